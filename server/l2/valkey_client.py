"""The connection to a Valkey or Redis, standalone or a cluster, and what its errors mean."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import valkey
from valkey import exceptions
from valkey.cluster import ClusterNode
from valkey.connection import PythonRespSerializer

from kvshm.server.l2.backend import BackendError
from kvshm.server.l2.valkey_url import ValkeyUrl

_TIMEOUT_S = 10
_READ_BYTES = 1 << 20
_JOINED_BYTES = 6000  # arguments up to this size are sent together
_CLUSTER_DOWN = "the cluster is down or lacks a node; bring it back, or give each node a replica"
# What an error may say after its class, and what that means. The first that matches counts.
_CAUSES = {
    r"AuthenticationError|NOAUTH|WRONGPASS": (
        "the store refuses the user or the password; correct them in --l2 or VALKEY_PASSWORD"
    ),
    r"NoPermissionError": (
        "the store's user lacks a permission; allow it the prefix's keys, and "
        "+@read +@write +@connection +cluster|slots"
    ),
    r"OutOfMemoryError": (
        "the store is full; set its maxmemory-policy to allkeys-lru, or raise its maxmemory"
    ),
    r"ReadOnlyError": "the store is a read-only replica; give --l2 the primary's address",
    r"MISCONF|NOREPLICAS": "the store refuses writes; check its disk and its replicas",
    r"BusyLoadingError": "the store is still loading its data; wait for it",
    r"DB index is out of range|Invalid Database|SELECT is not allowed": (
        "the store has no such database; correct the number in --l2, or leave it out"
    ),
    r"CERTIFICATE_VERIFY_FAILED": (
        "the store's certificate is not trusted, or is for another host; "
        "name its authority with ?ssl_ca_certs=FILE in --l2, and use the host that it names"
    ),
    r"ALERT_CERTIFICATE_REQUIRED|ALERT_UNKNOWN_CA|certificate required": (
        "the store wants a client's certificate that it trusts; "
        "add ssl_certfile and ssl_keyfile to --l2"
    ),
    r"max number of clients": "the store has too many clients; raise its maxclients",
    r"ClusterDownError|MasterDownError|SlotNotCoveredError": _CLUSTER_DOWN,
    r"ConnectionError|TimeoutError|ValkeyClusterException": (
        "the store or one of its nodes does not answer; check that it runs, its address in --l2, "
        "and whether it needs TLS (valkeys://) or not (valkey://)"
    ),
}


class ValkeyClient:
    """Connects at its first use, so that a store that is away does not keep the server down."""

    def __init__(self, url: ValkeyUrl) -> None:
        self._url = url
        self._client: Any = None
        self._cluster_nodes: list[tuple[str, int]] = []  # to ask, should the URL's own have died
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def connected(self) -> Iterator[Any]:
        """Give the library's client. Any failure within becomes a `BackendError`."""
        client = self._client
        try:
            client = client or self._connect()
            yield client
        except Exception as error:
            if isinstance(error, exceptions.ValkeyClusterException):
                self._drop(client)
            raise BackendError(_cause_of(error)) from None

    def _connect(self) -> Any:
        with self._lock:
            if not self._client:
                self._client = self._open_standalone() or self._open_cluster()
            return self._client

    def _open_standalone(self) -> Any:
        """Return None if the store is a cluster."""
        if self._cluster_nodes:
            return None
        url = self._url
        pool = valkey.ConnectionPool(
            host=url.host, port=url.port, db=url.database, **self._options()
        )
        client: Any = valkey.Valkey.from_pool(pool)
        with contextlib.ExitStack() as stack:
            stack.callback(client.close)
            # Any user may send this, unlike INFO. A store that does not know it is no cluster.
            with contextlib.suppress(exceptions.ResponseError):
                if b"cluster" in client.execute_command("HELLO", 2):
                    return None
            stack.pop_all()
        return client

    def _open_cluster(self) -> Any:
        if self._url.database:
            raise exceptions.DataError("Invalid Database")
        nodes = [ClusterNode(*it) for it in self._cluster_nodes]  # type: ignore[no-untyped-call]
        client: Any = valkey.ValkeyCluster(
            url=f"valkey://{self._url.endpoint}",  # only with a URL does it use `connection_class`
            startup_nodes=nodes,
            cluster_error_retry_attempts=1,
            **self._options(),
        )
        self._cluster_nodes = [(node.host, node.port) for node in client.get_nodes()]
        return client

    def _drop(self, client: Any) -> None:
        """A cluster's client forgets each node that fails, and with none left it never recovers."""
        with self._lock:
            if not client or client is not self._client:
                return
            self._client = None
        with contextlib.suppress(Exception):
            client.disconnect_connection_pools()

    def _options(self) -> dict[str, Any]:
        tls = self._url.tls
        base: Any = valkey.Connection if tls is None else valkey.SSLConnection

        class Connection(base):
            """Holds the options that a cluster's client does not pass on."""

            def __init__(self, **options: Any) -> None:
                # The default packer copies a whole command while it holds the GIL.
                packer = PythonRespSerializer(_JOINED_BYTES, lambda it: self.encoder.encode(it))
                options |= {"command_packer": packer, "socket_read_size": _READ_BYTES}
                super().__init__(**options, **tls or {})

        return {
            "connection_class": Connection,
            "username": self._url.username,
            "password": self._url.password,
            "socket_timeout": _TIMEOUT_S,
            "socket_keepalive": True,
        }


def _cause_of(error: Exception) -> str:
    """Never the error's own text, since a store's refusal may quote the password."""
    text = " ".join(f"{type(it).__name__} {it}" for it in (error, error.__cause__) if it)
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, text):
            return cause
    return f"the store fails with {type(error).__name__}; check its log, and that --l2 names it"
