"""Slotbook's control plane: the ledger, devices, models, engines and the driver that joins them."""

import os

from cluster.common.proxies import exempt_loopback

# huggingface-hub and ONNX Runtime read these once, when they are first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
exempt_loopback()
