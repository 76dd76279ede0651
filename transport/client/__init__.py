"""A client's end of the protocol: its socket, its state machine, and the thread that drives it."""
