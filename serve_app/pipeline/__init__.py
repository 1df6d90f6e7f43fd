"""Takes one run from its admission to its charge: authorise, reserve, schedule, relay, meter, settle.

Start with `Run.execute` in `run.py`. Each of its six steps has the module of the same name, but for
metering, which is in `settle.py`.

The pipeline knows no HTTP route. It speaks one form, which is OpenAI's chat, completions and embeddings, and each
protocol in `serve_app/api` translates to and from that. What differs between generating text and embedding it is
behind `Handler`, in `generation.py` and `embedding.py`. What differs between engines is in `cluster/engines/dialects`.
"""
