"""The server: one process on each host, which owns the pool and knows what is in it.

A plain store or load goes through these files, which are best read in this order:

    net/loop.py      the one thread, which takes requests from the socket
    service.py       a handler for each request, written as tasks.py explains
    sessions.py      what is kept for each client, and when its leases end
    store_queue.py   how a store waits for its space
    cache/cache.py   what a hit is, and how entries are leased
    cache/index.py   the entries, their eviction, and who listens to them

They import no optional feature. The features are in status/, optional/, keep/ and l2/. Each plugs
in through the hooks of feature.py, and assembly.py wires them. process/ starts and stops it all.
"""
