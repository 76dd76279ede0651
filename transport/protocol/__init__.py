"""What a client and the server agree on: addresses, messages, and their form on the wire."""
