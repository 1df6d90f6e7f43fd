"""What /metrics shows: every gateway's figures and the ledger's, from whichever gateway is asked."""
