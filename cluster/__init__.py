"""Slotbook's control plane: the ledger, devices, models, engines and the driver that joins them."""

import os

# huggingface-hub reads this once, when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
