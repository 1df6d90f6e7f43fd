"""This package holds what the control features share. Start with `service.py`, which lists what a service may use."""
