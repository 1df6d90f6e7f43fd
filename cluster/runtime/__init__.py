"""The owner of each device, which alone starts and stops engines there."""
