"""Takes one run from its admission to its charge: authorise, reserve, schedule, relay, meter, settle.

Start with `Run.execute` in `run.py`. Each of its six steps has the module of the same name, but for
metering, which is in `settle.py`.

The pipeline knows no HTTP route. It speaks one form, which is OpenAI's chat, completions and embeddings and
Cohere's rerank, and each protocol in `serve_app/api` translates to and from that. What differs between those is behind
`Handler`, in `generation.py` and `pooling.py`. What differs between engines is in `cluster/engines/dialects`.
"""
