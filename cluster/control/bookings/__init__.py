"""Bookings are made, moved and ended here, with the calendar's arithmetic from `cluster.booking`.

A booking travels through these modules in order:

- `service.py` takes the request, and `sale.py` prices it and finds it a place;
- `records.py` applies the events, and holds the price;
- `progress.py` and `lifecycle.py` start and end it, going by its replica's health in `uptime.py`;
- `relocation.py` moves it when its device leaves service;
- `gpu_use.py` measures a bare one's GPUs, and releases it if they stay idle;
- `history.py` keeps it in the projection once it has ended.
"""
