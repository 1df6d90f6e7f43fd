"""The gateway: Slotbook's Ray Serve application."""
