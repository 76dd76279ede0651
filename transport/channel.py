"""The client's end of the control channel: one socket, used by one thread at a time."""

import functools
import itertools
import os

import zmq

from kvshm.shm_layout.errors import Error
from kvshm.transport import wire
from kvshm.transport.address import Address
from kvshm.transport.messages import Body, Reply


def no_socket(cause: str | None) -> Error:
    return Error(f"cannot open a socket ({cause}); close some clients, or raise ulimit -n")


class Channel:
    def __init__(self, address: Address, epoch: int = 0, secret: bytes = b"", session: int = 0):
        self._credentials = epoch, secret, session
        self._ids = itertools.count(1)
        try:
            self._socket: zmq.Socket[bytes] = _context(os.getpid()).socket(zmq.DEALER)
        except zmq.ZMQError as error:
            raise no_socket(error.strerror) from None
        self._socket.linger = 0
        self._socket.ipv6 = address.is_ipv6
        self._socket.connect(address.url)
        self._timeout_ms = -1

    def send(self, body: Body) -> int:
        request_id = next(self._ids)
        try:
            self._socket.send(
                wire.encode_request(request_id, *self._credentials, body), zmq.NOBLOCK
            )
        except zmq.Again:
            raise Error("the server is not reading its requests; check that it runs") from None
        return request_id

    def receive(self, timeout_s: float) -> Reply | None:
        if (timeout_ms := round(timeout_s * 1000)) != self._timeout_ms:
            self._socket.rcvtimeo = self._timeout_ms = timeout_ms
        try:
            return wire.decode_reply(self._socket.recv())
        except zmq.Again:
            return None

    def close(self) -> None:
        self._socket.close()


@functools.cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """One per process: a forked child cannot use its parent's."""
    context = zmq.Context()
    context.max_sockets = context.get(zmq.SOCKET_LIMIT)  # the default would cap the clients
    return context
