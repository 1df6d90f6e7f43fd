"""The metrics that /metrics shows, and the records and traces of single requests.

`catalog.py` lists every metric and writes Prometheus text. `request_metrics.py` counts what a gateway's requests did.
The route, which gathers the samples of every gateway and of the ledger, is `serve_app.api.control.scrape`.
`request_log.py` keeps the record of each recent request, and `tracing.py` makes spans of it.
"""
