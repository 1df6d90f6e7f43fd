"""A launcher starts, lists and stops the machines that Slotbook rents. `control/rentals` decides when.

Every launcher is three commands, which `launcher.py` runs. `hf_jobs.py` is those for Hugging Face Jobs.
"""
