"""Puts Slotbook on Ray. No other folder of this package imports Ray."""
