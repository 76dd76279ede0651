"""The library's client, which takes tokens and tensors and gives back futures.

It checks its input, turns tokens into keys, and hands each store and load to `Transfers`. No method
takes a lock, so Ctrl-C or a signal handler may stop any of them anywhere and then call `close`.
"""

import collections
import contextlib
import functools
import hashlib
import operator
import secrets
from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from kvshm.connector import attach, tensors
from kvshm.connector.link import CLOSED, Link
from kvshm.connector.parsing import parse_flag, parse_retention
from kvshm.connector.token_keys import chunk_keys, count, leading_integers
from kvshm.connector.transfers import Transfers
from kvshm.shm_layout import arena
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.pool import Pool
from kvshm.transport.client.channel import A
from kvshm.transport.client.connection import SILENCE_S
from kvshm.transport.client.future import run_aside
from kvshm.transport.client.session import ask_once
from kvshm.transport.copy.plan import Ints
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.address import DEFAULT_URL, Address

if TYPE_CHECKING:
    import numpy as np
    import torch

    Integers = Sequence[int] | np.ndarray[Any, Any] | torch.Tensor

_TIMEOUT_S = 300.0
_HEARTBEAT_INTERVAL_S = 10.0
_RECENT_LOOKUPS = 256


class _Lookup(NamedTuple):
    """What a client remembers of a lookup, so that the retrieve which follows is not counted."""

    last_key: bytes
    hit_keys: bytes

    def covers(self, keys: bytes) -> bool:
        """Whether these keys are those that it asked for, or a leading part of its hit."""
        if keys and self.hit_keys.startswith(keys):
            return True
        return keys == self.hit_keys or keys[-m.KEY_BYTES :] == self.last_key


@dataclass(frozen=True, eq=False)
class _Registration:
    """What one call of `register` has set up. Each has its own link and session."""

    link: Link
    transfers: Transfers
    tensors: tensors.PagedTensors
    namespace: m.Namespace
    addresses: list[tuple["torch.Tensor", int]]  # where each tensor's memory was at that call
    lookups: collections.deque[_Lookup] = field(  # that no retrieve has followed yet
        default_factory=lambda: collections.deque(maxlen=_RECENT_LOOKUPS)
    )

    def keys(self, tokens: "Integers", length: int | None = None) -> bytes:
        length = count(tokens, "tokens") if length is None else length
        return chunk_keys(tokens, length, self.namespace.chunk_tokens)

    def note_lookup(self, keys: bytes, hit_chunks: int) -> None:
        self.lookups.append(_Lookup(keys[-m.KEY_BYTES :], keys[: hit_chunks * m.KEY_BYTES]))

    def retrieval(self, keys: bytes) -> m.Retrieve:
        """The request for a prefix. It counts as a lookup, unless it follows one."""
        covering = [lookup for lookup in self.lookups.copy() if lookup.covers(keys)]
        # A longer hit is left for the retrieve that takes more of it.
        earlier = min(covering, key=lambda lookup: len(lookup.hit_keys), default=None)
        if earlier:
            _discard(self.lookups, earlier)
        return m.Retrieve(self.namespace, keys, [0], is_lookup=not earlier)

    def blocks(self, block_ids: "Integers", keys: bytes) -> Ints:
        """Return a checked copy of as many block ids as the keys need."""
        if any(layer.data_ptr() != address for layer, address in self.addresses):
            raise Error(
                "a registered tensor's memory has moved, as it does on share_memory_, resize_ or "
                "being sent to another process; call register again"
            )
        chunks = len(keys) // m.KEY_BYTES
        needed = chunks * self.namespace.groups[0].entry_blocks
        ids = leading_integers(block_ids, needed, "block_ids")
        if len(ids) < needed:
            raise Error(
                f"{chunks * self.namespace.chunk_tokens} tokens need {needed} block ids, but "
                f"{len(ids)} were given; list the blocks from the start of the sequence"
            )
        self.tensors.memory.check_block_ids(ids)
        return ids


class Client:
    """A connection to a kvshm server, made by `kvshm.connect`. Safe to use from several threads."""

    def __init__(self, url: str, namespace: str, transport: str, save_decode_cache: bool) -> None:
        if not isinstance(namespace, str):
            raise Error(f"namespace must be a string that names the model, not {namespace!r}")
        self._address = Address.parse(url)
        self._name = namespace
        self._transport = attach.parse_transport(transport)
        self._save_decode_cache = parse_flag(save_decode_cache, "save_decode_cache")
        self._registrations: list[_Registration] = []  # the last counts; the others are closing
        self._unclosed: list[Transfers] = []  # each is listed until it has closed, whatever happens
        self._closed = False
        self._welcome = self._ask_once(m.Hello(), m.Welcome)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def chunk_size(self) -> int:
        """The tokens in a chunk. Only whole chunks are stored and hit."""
        own = self._registration
        return own.namespace.chunk_tokens if own else self._welcome.chunk_tokens

    def register(
        self, kv: "Sequence[torch.Tensor] | Mapping[Any, torch.Tensor]", block_size: int = 16
    ) -> None:
        """Name the tensors that hold KV, with the block as dimension 0. Replaces earlier ones."""
        layers = _layers(kv)
        paged = tensors.describe([[(layer, 1) for layer in layers]], layers[0].shape[0])
        addresses = [(layer, layer.data_ptr()) for layer in layers]
        names = [str(name) for name in kv] if isinstance(kv, Mapping) else []
        block_size = _whole_number(block_size, "block_size", least=1)
        register = m.Register(attach.label(self._name), secrets.token_hex(8))
        routes = attach.routes_for(self._transport, paged)
        opener = functools.partial(
            attach.attach, self._address, _TIMEOUT_S, register, paged, routes
        )
        link = Link(opener, _HEARTBEAT_INTERVAL_S)
        self._check_open()
        transfers = Transfers(link, paged, _TIMEOUT_S)
        try:
            self._unclosed.append(transfers)
            self._check_open()  # from here on, `close` finds it
            link.connect()
            namespace = self._namespace(link, paged, block_size, names)
            self._registrations.append(_Registration(link, transfers, paged, namespace, addresses))
        finally:
            if not any(each.transfers is transfers for each in self._registrations.copy()):
                self._retire(transfers)
        for replaced in self._registrations[:-1]:
            self._retire(replaced.transfers)
        if self._closed:  # meanwhile, by another thread
            self._retire(transfers)
        self._check_open()

    def store(
        self,
        tokens: "Integers",
        block_ids: "Integers",
        prompt_len: int | None = None,
        retain_s: float | None = None,
    ) -> Future[int]:
        """Cache the full chunks of the prompt. Resolves to the tokens newly written.

        With `retain_s`, they are evicted last for so many seconds.
        """
        own = self._registered()
        length = given = count(tokens, "tokens")
        if prompt_len is not None:
            length = min(given, _whole_number(prompt_len, "prompt_len", 0))
        keys = own.keys(tokens, given if self._save_decode_cache else length)
        chunks = list(range(len(keys) // m.KEY_BYTES))
        seconds = 0 if retain_s is None else parse_retention(retain_s, "retain_s")
        retentions = [m.Retention(seconds)] if seconds else []
        store = m.Store(own.namespace, keys, [chunks], length, self._save_decode_cache, retentions)
        return own.transfers.store(store, [own.blocks(block_ids, keys)])

    def lookup(self, tokens: "Integers") -> int:
        """How many leading tokens are cached; 0 while the server is down."""
        own = self._registered()
        lookup = m.Lookup(own.namespace, own.keys(tokens))
        try:
            session = own.link.get()
            found = session.call(lookup, m.Done, SILENCE_S + session.welcome.l2_deadline_s)
            own.note_lookup(lookup.keys, found.chunks)
            return found.chunks * own.namespace.chunk_tokens
        except Error:
            if own.link.inherited:
                raise
            return 0

    def retrieve(self, tokens: "Integers", block_ids: "Integers") -> Future[int]:
        """Load the cached prefix into the blocks. Resolves to its length in tokens."""
        own = self._registered()
        keys = own.keys(tokens)
        blocks = own.blocks(block_ids, keys)
        return own.transfers.load(own.retrieval(keys), [blocks], whole=False)

    @contextlib.contextmanager
    def view(self, tokens: "Integers") -> Iterator[list[list["torch.Tensor"]]]:
        """The cached prefix in place: for each chunk, `uint8` tensors over L1. Read them only."""
        own = self._registered()
        retrieve = own.retrieval(own.keys(tokens))
        session = own.link.get()
        if not (session.route and session.route.may_map_l1):
            raise Error("view needs L1 mapped, which a ring client does not do; use retrieve")
        pool = session.map_l1()
        with session.borrow() as borrow:
            found = session.call(retrieve, m.Found, borrow=borrow)
            yield _chunk_views(pool, found.extents, own.namespace.groups[0])

    def stats(self) -> dict[str, Any]:
        """The server's counters, as `kvshm status --json` prints them."""
        self._check_open()
        if own := self._registration:
            return own.link.get().call(m.Status(), m.Report).status
        return self._ask_once(m.Status(), m.Report).status

    def close(self) -> None:
        """Finish the queued transfers and disconnect."""
        self._closed = True
        for transfers in self._unclosed.copy():
            self._retire(transfers)

    @property
    def _registration(self) -> _Registration | None:
        latest = self._registrations[-1:]
        return latest[0] if latest else None

    def _retire(self, transfers: Transfers) -> None:
        """Close them, and only then forget them, so that an interrupted close can be repeated."""
        transfers.close()
        for registration in self._registrations.copy():
            if registration.transfers is transfers:
                _discard(self._registrations, registration)
        _discard(self._unclosed, transfers)

    def _ask_once(self, body: m.Body, expected: type[A]) -> A:
        return run_aside("ask", functools.partial(ask_once, self._address, body, expected))

    def _check_open(self) -> None:
        if self._closed:
            raise Error(CLOSED)

    def _registered(self) -> _Registration:
        own = self._registration
        self._check_open()
        if not own:
            raise Error(
                "call register(kv, block_size) first: the tensors' layout is part of the key"
            )
        return own

    def _namespace(
        self, link: Link, paged: tensors.PagedTensors, block_size: int, names: list[str]
    ) -> m.Namespace:
        chunk_tokens = link.get().welcome.chunk_tokens
        attach.check_chunk_size(chunk_tokens, block_size)
        # This text decides the keys of objects that users keep in L2, so it must not change.
        facts = ascii(("library", self._name, paged.signature, *names))
        identity = hashlib.sha256(facts.encode()).digest()
        group = m.Group(chunk_tokens // block_size, 0, paged.memory.block_bytes)
        return m.Namespace(identity, chunk_tokens, (group,))


def connect(
    url: str = DEFAULT_URL,
    namespace: str = "default",
    transport: str = "auto",
    save_decode_cache: bool = False,
) -> Client:
    """Connect to a running server. Clients share KV if their `namespace` and layout are equal."""
    return Client(url, namespace, transport, save_decode_cache)


def _discard(items: MutableSequence[Any], item: object) -> None:
    with contextlib.suppress(ValueError):  # another thread has removed it
        items.remove(item)


def _layers(kv: Any) -> list["torch.Tensor"]:
    if hasattr(kv, "data_ptr"):
        layers = [kv]
    elif isinstance(kv, Mapping):
        layers = list(kv.values())
    else:
        layers = list(kv) if isinstance(kv, Iterable) else []
    if not layers or not all(map(_has_strided_blocks, layers)):
        raise Error(
            "kv must be a list or dict of torch tensors, each dense, with the block as dimension 0"
        )
    counts = sorted({layer.shape[0] for layer in layers})
    if len(counts) > 1:
        raise Error(f"the tensors have {counts} blocks; dimension 0 must be the block in all")
    return layers


def _has_strided_blocks(layer: Any) -> bool:
    try:
        layer.data_ptr()
        return bool(layer.shape and layer.stride())
    except (AttributeError, RuntimeError):  # sparse and nested tensors raise
        return False


def _whole_number(value: Any, name: str, least: int) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if number >= least:
            return number
    raise Error(f"{name} is {value!r}; give a whole number of tokens, at least {least}")


def _chunk_views(pool: Pool, extents: bytes, group: m.Group) -> list[list["torch.Tensor"]]:
    import torch

    chunks: list[list[torch.Tensor]] = []
    position, chunk_bytes = 0, group.entry_blocks * group.block_bytes[0]
    for offset, size_bytes in arena.EXTENT.iter_unpack(extents):
        if position % chunk_bytes == 0:
            chunks.append([])
        chunks[-1].append(torch.from_numpy(pool.array[offset : offset + size_bytes]))
        position += size_bytes
    return chunks
