"""The methods of the Ledger actor, by subject. Each is a thin shell around a decision or a view."""
