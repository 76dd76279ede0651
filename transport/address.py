"""Server addresses, as people type them."""

import ipaddress
import re
import socket
from typing import NamedTuple

from kvshm.shm_layout.errors import Error

DEFAULT_PORT = 5555
DEFAULT_URL = f"tcp://localhost:{DEFAULT_PORT}"

_FORM = re.compile(
    r"(?:\[(?P<v6>[^]]+)\]|(?P<name>[\w.*-]+))(?:\s*:\s*(?P<port>\d{1,9}))?", re.ASCII
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        rest = re.sub(r"(?i)^tcp://", "", str(text).strip()).rstrip("/")
        if _is_ipv6(rest):
            rest = f"[{rest}]"
        match = _FORM.fullmatch(rest)
        # A bare number is a port in the wrong place, which the resolver would read as an address.
        if not match or (not _is_ipv6(match["v6"]) if match["v6"] else match["name"].isdigit()):
            raise Error(f"{text!r} is not a server address; write it like {DEFAULT_URL}")
        port = int(match["port"] or default_port)
        if not 0 <= port < 1 << 16:
            raise Error(f"{port} is not a port; use a number up to 65535")
        host = (match["v6"] or match["name"]).lower()
        return cls("0.0.0.0" if host == "*" else host, port)

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def url(self) -> str:
        return (
            f"tcp://[{self.host}]:{self.port}" if self.is_ipv6 else f"tcp://{self.host}:{self.port}"
        )

    def resolve(self) -> list["Address"]:
        """Numeric forms, IPv4 first, so that both ends mean the same by `localhost`."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise Error(f"cannot resolve {self.host!r} ({error}); try localhost") from None
        return [Address(str(info[4][0]), self.port) for info in sorted(found, key=lambda i: i[0])]


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
