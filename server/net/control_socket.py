"""The control socket, and whether a new client could get through it."""

import contextlib
import errno
import logging
import os
import resource
import socket
from collections.abc import Iterable
from pathlib import Path

import zmq

from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

# The last descriptors are for telling clients why they are refused, and for the health check.
_RESERVE = 16
_SNDMORE = int(zmq.SNDMORE)  # enums are slow


class ControlSocket:
    """A ZMQ ROUTER on TCP or a Unix socket. Only the loop's thread may use it."""

    def __init__(self, address: Address, gid: int | None) -> None:
        self._files: dict[Path, int | None] = {}  # what clients open, and each one's inode
        self._obstacle: str | None = None
        self._socket_file = Path(address.path) if address.path else None
        numeric = address.resolve()[0]
        self._context = zmq.Context()
        self.socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        self.socket.linger = 200  # for the last replies
        self.socket.maxmsgsize = MAX_MESSAGE_BYTES
        self.socket.rcvhwm = 64
        self.socket.ipv6 = numeric.is_ipv6
        try:
            if self._socket_file:
                _check_vacant(self._socket_file, address)
            self.socket.bind(numeric.url)
            if self._socket_file:
                self.depend_on([self._socket_file])
                segment.share(self._socket_file, gid)
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise _cannot_listen(address, error.errno or 0) from None
        bound = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.address = address._replace(port=Address.parse(bound).port)

    def receive(self) -> tuple[bytes, bytes]:
        """Return the sender and the frame of the next message. Any further parts are dropped."""
        peer, part = self.socket.recv(), self.socket.recv(copy=False)
        frame = part.bytes
        while part.more:
            part = self.socket.recv(copy=False)
        return peer, frame

    def send(self, peer: bytes, frame: bytes) -> None:
        """This never blocks: ZMQ drops what a peer that has left or does not read cannot take."""
        self.socket.send(peer, _SNDMORE)
        self.socket.send(frame)

    def depend_on(self, paths: Iterable[Path]) -> None:
        """Name files that a new client must open, so that `check` notices if one is deleted."""
        self._files.update((path, _inode(path)) for path in paths)

    def check(self) -> None:
        """Raise if no new client could connect. The log says so once, and when it is over."""
        obstacle = self._missing_file() or _shortage()
        if obstacle and obstacle != self._obstacle:
            log.error("no new client can connect: %s", obstacle)
        elif self._obstacle and not obstacle:
            log.warning("new clients can connect again")
        self._obstacle = obstacle
        if obstacle:
            raise Error(obstacle)

    def keep_descriptors_free(self) -> None:
        """Hang up on the connections that have taken the very last descriptors.

        With none left, ZMQ would spin on a connection that it cannot accept, and the health check
        could not be answered.
        """
        if not _shortage():
            return
        with contextlib.suppress(Error):
            self.check()  # for the log
        for fd in range(_limit() - _RESERVE // 2, _limit()):
            with contextlib.suppress(OSError):  # it is free, or no socket
                self._hang_up_if_ours(fd)

    def close(self) -> None:
        self._context.destroy()
        path = self._socket_file
        if path and _inode(path) == self._files.get(path, -1):
            path.unlink(missing_ok=True)

    def _hang_up_if_ours(self, fd: int) -> None:
        """The descriptor stays ZMQ's, which closes it on seeing the end of the connection."""
        connection = socket.socket(fileno=fd)
        try:
            local = connection.getsockname()
            if connection.family == socket.AF_UNIX:
                is_ours = bool(self.address.path) and local == self.address.path
            else:
                is_ours = not self.address.path and local[1] == self.address.port
            if is_ours:
                connection.shutdown(socket.SHUT_RDWR)
        finally:
            connection.detach()

    def _missing_file(self) -> str | None:
        for path, inode in self._files.items():
            if _inode(path) != inode:
                return (
                    f"the server's {path} has been deleted; restart the server, and if systemd "
                    "did it at a logout, run it as a system user or set RemoveIPC=no"
                )
        return None


def is_in_reserve(fd: int) -> bool:
    """Whether few descriptors are left above this one. The kernel hands out the lowest free."""
    return fd >= _limit() - _RESERVE


def _shortage() -> str | None:
    """A message if the process has nearly run out of descriptors, or else None."""
    with contextlib.suppress(OSError):
        lowest_free = os.eventfd(0)
        os.close(lowest_free)
        if not is_in_reserve(lowest_free):
            return None
    return (
        f"the server has nearly all of its {_limit()} descriptors open; close some clients, or "
        "restart it with a higher ulimit -n (systemd: LimitNOFILE)"
    )


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _inode(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return path.stat().st_ino
    return None


def _check_vacant(path: Path, address: Address) -> None:
    """ZMQ would replace whatever is there, be it a live server's socket or someone's file."""
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise OSError(errno.EEXIST, "")
    with contextlib.suppress(ConnectionRefusedError):  # what a killed server left
        with contextlib.suppress(TimeoutError):
            address.knock(1.0)
        raise OSError(errno.EADDRINUSE, "")


def _cannot_listen(address: Address, number: int) -> Error:
    if not address.path:
        remedy = "stop what is using it, or choose another --port or --host"
    elif number == errno.EADDRINUSE:
        remedy = "stop what is using it, or choose another --host"
    elif number == errno.EPERM:
        remedy = "give --shm-group one of this user's groups"
    else:
        remedy = "give --host a new file's path, in a directory that this user may write"
    return Error(f"cannot listen on {address.url} ({os.strerror(number)}); {remedy}")
