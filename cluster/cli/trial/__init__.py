"""The command `doctor --gpu-trial`, which tries what only a real GPU can show, and writes a report that may be shared.

Start with `command.py`. `device_checks.py` needs only the driver, and `engine_checks.py` a server with a model.
"""
