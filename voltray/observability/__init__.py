"""Shows what a running pipeline is doing: metrics, traces, health, a page and a terminal view.

All of it runs in the driver, from the totals that the supervisor gathers anyway.
"""
