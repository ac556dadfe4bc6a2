"""Every decision, and no I/O.

Code outside sets the clock and calls a method for what has happened. The core changes its state, and leaves orders
in `Process.orders` and timers on the clock. It reports an outcome by calling the function that it was given for it.

Each folder uses only those before it: base, limits, status, link, calls, delivery, translation, clients, and mount.py.
"""
