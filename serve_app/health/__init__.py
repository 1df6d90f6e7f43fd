"""Slotbook's own requests to a replica: the self-check, the model check and the profile."""
