"""The server's sockets: the loop that serves the control socket, and HTTP for watching."""
