"""The benchmark of seats on production traces: four seats are used as people use them, beside 32 spot streams.

Start with `__main__.py`. `workloads` reads or draws the requests, `engines` defines what they run on, `on_fake_clock`
and `over_http` replay them, and `outcome` scores what the clients saw.
"""
