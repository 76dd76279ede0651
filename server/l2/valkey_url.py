"""The URL of a Valkey or Redis. No error here quotes it, since it may hold a password.

valkey://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE][/PREFIX][?OPTION=VALUE&...]
"""

import os
import re
import ssl
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from kvshm.shm_layout.errors import Error

_DEFAULT_PORT = 6379
_DEFAULT_PREFIX = "kvshm"
_TLS_FILES = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"
_TLS_CHOICES: dict[str, dict[str, Any]] = {
    "ssl_cert_reqs": {"required": "required", "none": "none"},
    "ssl_check_hostname": {"true": True, "false": False},
}


@dataclass(frozen=True)
class ValkeyUrl:
    scheme: str
    host: str
    port: int
    database: int
    prefix: str
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    tls: dict[str, Any] | None  # in the client's own words

    @classmethod
    def parse(cls, url: str) -> "ValkeyUrl":
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
            # A password with a bare / or ? in it would end up in the prefix, and so in the log.
            if not host or port == 0 or "#" in url or "@" in parts.path + parts.query:
                raise ValueError
        except ValueError:
            raise Error(
                "--l2 must be like valkey://USER:PASSWORD@HOST:PORT/PREFIX, with one host; "
                "percent-encode the password, or give it in VALKEY_PASSWORD"
            ) from None
        database, prefix = _database_and_prefix(unquote(parts.path).strip("/"))
        is_tls = parts.scheme in ("valkeys", "rediss")
        if parts.query and not is_tls:
            raise Error("--l2 takes options only for TLS; write valkeys://, or leave them out")
        password = unquote(parts.password or "") or os.getenv("VALKEY_PASSWORD", "").strip("\r\n")
        username = unquote(parts.username or "")
        tls = _tls_options(parts.query) if is_tls else None
        return cls(
            parts.scheme,
            host,
            port or _DEFAULT_PORT,
            database,
            prefix,
            username or None,
            password or None,
            tls,
        )

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        database = f"/{self.database}" if self.database else ""
        return f"{self.scheme}://{self.endpoint}{database}/{self.prefix}"


def _database_and_prefix(path: str) -> tuple[int, str]:
    """A leading number is the database, as in every other client's URLs."""
    match = re.fullmatch(r"([0-9]{1,9})(?:/(.*))?", path, re.DOTALL)
    database, prefix = (int(match[1]), match[2]) if match else (0, path)
    if prefix and (not prefix.isprintable() or set(prefix) & set("{}")):
        raise Error(
            "the prefix in --l2 has a brace or a control character; leave it out, "
            "since braces decide where a cluster puts a key"
        )
    return database, prefix or _DEFAULT_PREFIX


def _tls_options(query: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name in _TLS_FILES:
            options[name] = value
        elif name not in _TLS_CHOICES:
            names = ", ".join([*_TLS_FILES, *_TLS_CHOICES])
            raise Error(f"--l2 has an unknown option; choose from {names}")
        elif value.lower() in _TLS_CHOICES[name]:
            options[name] = _TLS_CHOICES[name][value.lower()]
        else:
            raise Error(f"{name} in --l2 must be {' or '.join(_TLS_CHOICES[name])}")
    _check_tls_files(*map(options.get, _TLS_FILES))
    # The client by itself would accept any host's certificate.
    checks_host = options.get("ssl_check_hostname", True) and options.get("ssl_cert_reqs") != "none"
    return options | {"ssl_check_hostname": checks_host}


def _check_tls_files(authorities: str | None, certificate: str | None, key: str | None) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if authorities is not None:
            context.load_verify_locations(authorities)
        if certificate is not None or key is not None:
            context.load_cert_chain(certificate or "", key, password="")  # so as not to prompt
    except (OSError, ValueError) as error:
        cause = "it is not in PEM" if isinstance(error, ssl.SSLError) else "it cannot be read"
        raise Error(
            f"a TLS file in --l2 is not usable, as {cause}; check ssl_ca_certs, and that "
            "ssl_certfile and ssl_keyfile are a pair without a passphrase"
        ) from None
