"""How requests and bytes travel between a client and the server.

Each part imports only those below it.

    client/    A client's end of the protocol: transfers, the connection and the session.
    routes/    The three ways for KV to reach L1, each with both of its ends.
    cuda/      The CUDA driver: DMA, pinning and IPC handles.
    lane.py    A thread that runs copies in order.
    copy/      Plans, which say what to copy where, and the copier for the CPU.
    protocol/  Addresses and messages.
    latch.py   Waiting for another thread without sharing a lock with it.
"""
