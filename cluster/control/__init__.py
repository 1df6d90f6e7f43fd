"""The control features, and the Ledger actor that serves them."""
