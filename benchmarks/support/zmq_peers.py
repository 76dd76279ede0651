"""The far ends of the ZMQ baselines. Each runs as a `Remote`."""

import tempfile
import threading

import numpy as np
import zmq


class Echo:
    """The sockets and transport of kvshm's control channel, with nothing behind them."""

    def __init__(self):
        self._socket = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.bind("tcp://127.0.0.1:*")
        self._address = self._socket.last_endpoint.decode()
        threading.Thread(target=self._serve, daemon=True).start()

    def address(self):
        return self._address

    def close(self):
        pass

    def _serve(self):
        while True:
            peer, body = self._socket.recv(), self._socket.recv()
            self._socket.send(peer, zmq.SNDMORE)
            self._socket.send(body)


class Sink:
    """Keeps the last payload, and sends it back when asked."""

    def __init__(self, size_bytes):
        self._memory = np.ones(size_bytes, np.uint8)
        self._folder = tempfile.TemporaryDirectory()
        self._socket = zmq.Context.instance().socket(zmq.PAIR)
        self._socket.sndbuf = self._socket.rcvbuf = 4 << 20
        self._socket.copy_threshold = 0
        self._socket.bind(self.address())
        threading.Thread(target=self._serve, daemon=True).start()

    def address(self):
        return f"ipc://{self._folder.name}/payload"

    def close(self):
        self._folder.cleanup()

    def _serve(self):
        while True:
            direction, count, piece_bytes = self._socket.recv_json()
            pieces = self._memory[: count * piece_bytes].reshape(count, piece_bytes)
            if direction == "store":
                for piece in pieces:
                    self._socket.recv_into(piece)
                self._socket.send(b"")
            else:
                for piece in pieces:
                    self._socket.send(piece, copy=False)
