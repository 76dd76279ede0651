"""The connector's settings, from `kv_connector_extra_config` and `kv_transfer_params`."""

import contextlib
import difflib
import functools
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kvshm.connector.attach import parse_transport
from kvshm.connector.engine import Endpoint
from kvshm.connector.parsing import parse_count, parse_flag, parse_retention, parse_seconds
from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.hosts import launched_node, may_span_hosts
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.runtime import Runtime
from kvshm.transport.protocol.address import DEFAULT_PORT, DEFAULT_URL, Address

log = logging.getLogger(__name__)

_PREFIXES = ("kvshm.", "lmcache.mp.")
_REQUEST_PREFIXES = ("kvshm.", "lmcache.")
_TAG = re.compile(r"(?is)\s*(?:kvshm|lmcache)\.tag\.(.+)")


def _host(value: Any, name: str) -> str:
    """Check a host's name, which may bring its own port."""
    try:
        Address.parse(value)
    except Error as error:
        raise Error(f"{name}: {error}") from None
    return str(value).strip()


def _port(value: Any, name: str) -> int:
    with contextlib.suppress(Error):
        if 0 < (port := parse_count(value, name)) < 1 << 16:
            return port
    raise Error(f"{name} is {value!r}; set it to the server's --port, from 1 to 65535")


def _urls(value: Any, name: str) -> list[str]:
    if isinstance(value, str) and re.match(r'\s*\[\s*"', value):
        try:
            value = json.loads(value)
        except ValueError:
            raise Error(
                f"{name} is {value!r}; give one URL, or a list of one for each node"
            ) from None
    urls = value if isinstance(value, list | tuple) else str(value).split(",")
    urls = [url for url in (str(url).strip() for url in urls) if url]
    if not urls:
        raise Error(f"{name} names no server; give one URL, or a list of one for each node")
    return [_host(url, name) for url in urls]


def _weights(value: Any, name: str) -> str:
    if (word := str(value).strip().lower()) not in ("files", "content"):
        raise Error(f"{name} is {value!r}; set it to files or content")
    return word


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "host": _host,
    "port": _port,
    "server_urls": _urls,
    "mq_timeout": parse_seconds,
    "heartbeat_interval": parse_seconds,
    "save_decode_cache": parse_flag,
    "lazy_offload": parse_flag,
    "weights": _weights,
    "transport": lambda value, name: parse_transport(value),
}

# LMCache's keys that have no effect here.
_NOT_NEEDED = {
    "mp_transfer_mode": "kvshm picks its route by a test copy; kvshm.transport overrides that",
    "isolated_ipc": "the engine must still share /dev/shm with the server, though nothing else",
    "use_vmm_api": "kvshm takes its mapped route for VMM memory",
    "eager_prefetch": "lookups are always sent as a request arrives",
    "nonblocking_lookup_status": "a lookup is one round trip, and never blocks",
    "hash_algorithm": "kvshm uses vLLM's own block hashes",
    "save_unfull_chunk": "kvshm stores whole chunks, and vLLM computes the rest of a prompt",
    "autostart.server_args": "kvshm starts no server by itself",
    "autostart.wait_timeout": "vLLM never waits for the server",
    **dict.fromkeys(
        (
            f"lazy_offload_{name}"
            for name in (
                *("policy", "horizon_steps", "max_drain_per_step"),
                *("max_deferral_seconds", "threshold", "select_count"),
            )
        ),
        "lazy_offload follows the pace of vLLM's own evictions",
    ),
}
# Those that ask, when true, for something that kvshm does not do.
_REFUSED_IF_ON = {
    "autostart": "run `kvshm server` yourself, or call kvshm.serve() from Python",
    "transfer_intermediate_tensors": "remove it, since kvshm moves KV alone",
}
# What people look for here, some from LMCache's in-process connector, and the server decides.
_SERVER_FLAGS = {
    "chunk_size": "--chunk-size",
    "l1_size_gb": "--l1-size-gb",
    "max_local_cpu_size": "--l1-size-gb",
}
_KEYS = (*_PARSERS, *_NOT_NEEDED, *_REFUSED_IF_ON)
_REQUEST_KEYS = ("skip_save", "skip_load", "max_offload_tokens", "retain_s", "explain")
_NOT_NEEDED_IN_A_REQUEST = {
    "cached_token_stats": (
        "with --enable-prompt-tokens-details, vLLM reports a request's cached tokens in its usage"
    ),
    "lmcache.temporary_unfull_chunk": "kvshm stores whole chunks only",
    "lmcache.ttl": "entries do not expire, but are evicted when their room is needed",
}


@dataclass(frozen=True)
class Settings:
    """An engine's settings. docs/reference.md describes each."""

    address: Address
    mq_timeout: float = 300.0
    heartbeat_interval: float = 10.0
    save_decode_cache: bool = False
    lazy_offload: bool = False
    transport: str = "auto"
    weights: str = "files"
    notices: tuple[str, ...] = ()  # a line for each key that has no effect
    later_addresses: tuple[Address, ...] = ()  # of nodes 1 and up, unless `address` serves all

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any] | None) -> "Settings":
        values: dict[str, Any] = {}
        notices = []
        for typed, value in (extra_config or {}).items():
            key = str(typed).strip().lower()
            prefix = next((prefix for prefix in _PREFIXES if key.startswith(prefix)), "")
            name = key.removeprefix(prefix)
            if value is None or (name == "server_urls" and value in ("", [])):
                continue
            if not prefix and name != "save_decode_cache":
                # Not ours to refuse: vLLM and other connectors keep their keys here too.
                notices.append(f"{typed!r} has no effect on kvshm; {_hint(name, 'kvshm.', _KEYS)}")
            elif name in _PARSERS:
                parsed = _PARSERS[name](value, key)
                if values.setdefault(name, parsed) != parsed:
                    raise Error(f"{name} is set twice, to different values; keep one")
            elif name in _REFUSED_IF_ON:
                if parse_flag(value, key):
                    raise Error(f"{key} is not supported; {_REFUSED_IF_ON[name]}")
                notices.append(f"{key} is not needed: it is always off")
            elif name in _NOT_NEEDED:
                notices.append(f"{key} is not needed: {_NOT_NEEDED[name]}")
            else:
                raise Error(f"{typed!r} is not a setting; {_hint(name, prefix, _KEYS)}")
        host, port = values.pop("host", None), values.pop("port", None)
        url, *later_urls = values.pop("server_urls", None) or [host or "localhost"]
        address, *later = (Address.parse(each, port or DEFAULT_PORT) for each in (url, *later_urls))
        if port not in (None, address.port) or Address.parse(host or url, address.port) != address:
            notices.append(f"the address settings disagree, and {address.url} is the one in use")
        return cls(address, notices=tuple(notices), later_addresses=tuple(later), **values)

    def check_nodes(self, config: manifest.Config) -> None:
        """Raise `Error` unless there is one address for all nodes, or one for each."""
        servers, (_, nodes) = 1 + len(self.later_addresses), launched_node(config)
        if servers not in (1, nodes):
            raise Error(
                f"server_urls names {servers} servers, but --nnodes is {nodes}; give one URL for "
                "each node in the order of --node-rank, or one that means each node's own server, "
                f"such as {DEFAULT_URL}"
            )

    def address_for(self, config: manifest.Config) -> Address:
        """This node's server. A list that is too short still tells where to report that."""
        node, _ = launched_node(config)
        is_listed = 0 < node <= len(self.later_addresses)
        return self.later_addresses[node - 1] if is_listed else self.address

    def endpoint(self, config: manifest.Config, runtime: Runtime) -> Endpoint:
        names = config.model_config.model, str(config.kv_transfer_config.engine_id)
        patience = self.mq_timeout, self.heartbeat_interval
        ranks = config.parallel_config.world_size if may_span_hosts(config) else 0
        served_name = str(config.model_config.served_model_name or "")
        return Endpoint(
            self.address_for(config), *patience, *names, runtime, ranks, served_name=served_name
        )


@dataclass(frozen=True)
class RequestOptions:
    """What one request asks of the cache."""

    skip_save: bool = False
    skip_load: bool = False
    max_offload_tokens: int | None = None
    retain_s: float = 0.0
    tags: str = ""  # requests share entries only if these are equal
    explain: bool = False

    @classmethod
    def parse(cls, params: Mapping[str, Any] | None) -> "RequestOptions":
        """Under both prefixes, the stricter value holds."""
        given = {str(key).strip().lower(): value for key, value in (params or {}).items()}
        for key in given:
            prefix, _, name = key.partition(".")
            if reason := _NOT_NEEDED_IN_A_REQUEST.get(key):
                _say_once(f"{key} is not needed: {reason}")
            # It may be a misspelt wish to keep this prompt out of the cache.
            elif f"{prefix}." in _REQUEST_PREFIXES and not (
                name in _REQUEST_KEYS or _TAG.match(key)
            ):
                hint = _hint(name[:100], f"{prefix}.", _REQUEST_KEYS)
                raise Error(f"{key[:100]!r} is not a request option; {hint}")

        def read(name: str, parse: Callable[[Any, str], Any]) -> list[Any]:
            keys = (prefix + name for prefix in _REQUEST_PREFIXES)
            return [parse(given[key], key) for key in keys if given.get(key) is not None]

        return cls(
            any(read("skip_save", parse_flag)),
            any(read("skip_load", parse_flag)),
            min(read("max_offload_tokens", parse_count), default=None),
            min(read("retain_s", parse_retention), default=0.0),
            _tags(params or {}),
            any(read("explain", parse_flag)),
        )


def is_request_key(key: object) -> bool:
    """Whether a key of `kv_transfer_params` is meant for kvshm."""
    name = str(key).strip().lower()
    return name.startswith(_REQUEST_PREFIXES) or name in ("kv_hints", *_NOT_NEEDED_IN_A_REQUEST)


def _tags(params: Mapping[str, Any]) -> str:
    """A request's tags as one string, whatever their order and prefix.

    In doubt two tags differ, as do `User` and `user`.
    """
    tags = set()
    for key, value in params.items():
        if value is not None and (match := _TAG.match(str(key))):
            if not isinstance(value, str | int | float):
                raise Error(f"{str(key)[:100]!r} must be a string or a number")
            tags.add((match[1].strip(), repr(value)))
    return repr(sorted(tags)) if tags else ""


def _hint(name: str, prefix: str, known: Iterable[str]) -> str:
    last = name.rpartition(".")[2]
    if last in _SERVER_FLAGS:
        return f"give the server {_SERVER_FLAGS[last]} instead"
    for part in (name, last):
        if close := difflib.get_close_matches(part, known, n=1):
            return f"did you mean {prefix}{close[0]}?"
    return "remove it"


@functools.cache
def _say_once(notice: str) -> None:
    log.warning("kvshm: %s", notice)
