"""The values that the ledger, gateways, owners and the driver send each other."""
