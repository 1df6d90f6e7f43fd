"""The ledger keeps what is small and must be exact of files and batches: owners, sizes, expiry, terms and progress.

Their contents hold prompts, and are in the store that `serve_app/api/batches/store.py` describes. Start with
`records.py`. `files.py` and `decisions.py` decide what tenants ask for, and `progress.py` what gateways report.
"""
