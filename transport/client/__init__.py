"""A client's end of the protocol. Read `transfer`, `connection` and `session`, in that order."""
