"""Server addresses, as people type them."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple

from kvshm.shm_layout.errors import Error

DEFAULT_PORT = 5555
DEFAULT_URL = f"tcp://localhost:{DEFAULT_PORT}"
DEFAULT_HTTP_PORT = 8080

_MAX_PATH_BYTES = 107  # of the kernel's sockaddr_un
_FORM = re.compile(
    r"(?:\[(?P<v6>[^]]+)\]|(?P<name>[\w.*-]+))(?:\s*:\s*(?P<port>\d{1,9}))?", re.ASCII
)


class Address(NamedTuple):
    """Where a server listens: a TCP host and port, or a Unix socket."""

    host: str  # or the absolute path of a Unix socket, which has port 0
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        if unix := re.fullmatch(r"(?is)ipc:(?://)?(.*)", str(text).strip()):
            return cls(_socket_path(unix[1]), 0)
        rest = re.sub(r"(?i)^tcp://", "", str(text).strip()).rstrip("/")
        if _is_ipv6(rest):
            rest = f"[{rest}]"
        match = _FORM.fullmatch(rest)
        # A bare number is a port in the wrong place, which the resolver would read as an address.
        is_bare_number = match and match["name"] and match["name"].isdigit()
        is_bad_ipv6 = match and match["v6"] and not _is_ipv6(match["v6"])
        if not match or is_bare_number or is_bad_ipv6:
            raise Error(
                f"{text!r} is not a server address; write it like {DEFAULT_URL} or ipc:///PATH"
            )
        port = int(match["port"] or default_port)
        if not 0 <= port < 1 << 16:
            raise Error(f"{port} is not a port; use a number up to 65535")
        host = (match["v6"] or match["name"]).lower()
        return cls("0.0.0.0" if host == "*" else host, port)

    @property
    def path(self) -> str | None:
        return self.host if self.host.startswith("/") else None

    @property
    def is_ipv6(self) -> bool:
        return not self.path and ":" in self.host

    @property
    def url(self) -> str:
        if self.path:
            return f"ipc://{self.path}"
        return (
            f"tcp://[{self.host}]:{self.port}" if self.is_ipv6 else f"tcp://{self.host}:{self.port}"
        )

    def resolve(self) -> list["Address"]:
        """Return its numeric forms, IPv4 first, so that both ends mean the same by `localhost`."""
        if self.path:
            return [self]
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise Error(f"cannot resolve {self.host!r} ({error}); try localhost") from None
        return [Address(str(info[4][0]), self.port) for info in sorted(found, key=lambda i: i[0])]

    def knock(self, timeout_s: float) -> None:
        """Connect and hang up, or raise an OSError. It is a TimeoutError if the backlog is full."""
        if not self.path:
            return socket.create_connection(self, timeout_s).close()
        with socket.socket(socket.AF_UNIX) as unix:
            unix.settimeout(timeout_s)
            try:
                unix.connect(self.path)
            except BlockingIOError:
                raise TimeoutError from None


def _socket_path(path: str) -> str:
    if not path.startswith("/") or not path.isprintable():
        raise Error(
            f"{path!r} is not an absolute path; write a Unix socket with three slashes, "
            "like ipc:///dev/shm/kvshm.sock"
        )
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise Error(f"a Unix socket's path may have {_MAX_PATH_BYTES} bytes; shorten {path!r}")
    return os.path.normpath(path)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
