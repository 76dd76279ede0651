"""The control messages and their limits. docs/contributing/protocol.md tells how they are used."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

RELEASE = "0.3.0"
VERSION = 5  # of the protocol
KEY_BYTES = 16
MAX_MESSAGE_BYTES = 32 << 20
MAX_TOGETHER = 32  # requests in one frame
MAX_CHUNKS = 1 << 18  # in one request: a million tokens at a chunk size of 4
MAX_ENTRIES = 1 << 20  # in one request: its chunks times its groups
MAX_CHUNK_TOKENS = 1 << 20
MAX_REGIONS = 1 << 19
MAX_GROUPS = 255
MAX_RANKS = 256
MAX_ALLOCATIONS = 4096
MAX_LABEL_CHARS = 200
MAX_REASON_CHARS = 500
MAX_SETTINGS = 512
MAX_FOLLOWED = 2048  # chunks that one request asks about
MAX_OWN_HITS = 4096  # in one `Tally`
MAX_L2_DEADLINE_S = 60
MAX_LOOKUP_WAIT_S = 10
MAX_RETAIN_S = 3600
NO_SESSION = "the server does not know this session; register again"  # a refusal that ends it

Count = Annotated[int, Meta(ge=0, le=1 << 48)]
Id = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
TokensPerS = Annotated[float, Meta(ge=0)]  # an engine's prefill, for L2 to beat; 0 if unknown
ChunkTokens = Annotated[int, Meta(ge=1, le=MAX_CHUNK_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Digest = Annotated[bytes, Meta(max_length=64)]
Label = Annotated[str, Meta(max_length=MAX_LABEL_CHARS)]
Keys = Annotated[bytes, Meta(max_length=MAX_CHUNKS * KEY_BYTES)]  # chained, from the first chunk
Chunks = Annotated[list[Count], Meta(max_length=MAX_CHUNKS)]
PerGroup = Meta(max_length=MAX_GROUPS)
Route = Literal["cuda_ipc", "mapped", "ring"]
EngineState = Literal["caching", "private", "uncached"]
UncachedReason = Literal[
    "engine", "no_server", "bad_option", "adapter", "media", "streaming", "positions", "untested"
]


class Group(Struct, frozen=True, array_like=True):
    """A cache group. An entry holds the last `entry_blocks` blocks of its chunk."""

    entry_blocks: ChunkTokens
    window_chunks: Count  # how many entries a hit needs at its end; 0 is all: full attention
    block_bytes: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_RANKS)]  # by rank
    replicas: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1  # neighbouring ranks that share a shard

    @property
    def shard_block_bytes(self) -> tuple[int, ...]:
        return self.block_bytes[:: self.replicas]

    def needed_chunks(self, hit_chunks: int) -> range:
        first = max(0, hit_chunks - self.window_chunks) if self.window_chunks else 0
        return range(first, hit_chunks)


class Namespace(Struct, frozen=True, array_like=True):
    """All that KV depends on, but for the prefix. Entries are shared only within one."""

    identity: Digest
    chunk_tokens: ChunkTokens
    groups: Annotated[tuple[Group, ...], Meta(min_length=1, max_length=MAX_GROUPS)]
    # Of an engine on several hosts: the ranks on this one, which are all that the groups describe.
    ranks: Annotated[tuple[Count, ...], Meta(max_length=MAX_RANKS)] = ()

    def __post_init__(self) -> None:
        if self.ranks and any(len(group.block_bytes) != len(self.ranks) for group in self.groups):
            raise ValueError("every group must have a size for each of the namespace's ranks")
        if all(group.replicas == 1 for group in self.groups):
            return
        for group in self.groups:
            repeated = [size for size in group.shard_block_bytes for _ in range(self.replicas)]
            if group.replicas != self.replicas or repeated != list(group.block_bytes):
                raise ValueError("ranks that share a shard must have equal blocks in every group")

    @property
    def replicas(self) -> int:
        return self.groups[0].replicas

    def position_of(self, rank: int) -> int:
        """Where a rank is in each group's `block_bytes`. A rank of another host is past the end."""
        if not self.ranks:
            return rank
        return self.ranks.index(rank) if rank in self.ranks else len(self.ranks)


class Retention(Struct, frozen=True, array_like=True):
    seconds: Annotated[float, Meta(gt=0, le=MAX_RETAIN_S)]
    name: Label = ""  # without one, it goes by its last chunk


Retentions = Annotated[list[Retention], Meta(max_length=32)]


class EngineReport(Struct, frozen=True, array_like=True):
    """What an engine says of itself. `settings` are those that its namespace depends on."""

    state: EngineState
    reason: Annotated[str, Meta(max_length=MAX_REASON_CHARS)] = ""
    ranks: Count = 0
    settings: Annotated[dict[Label, Label], Meta(max_length=MAX_SETTINGS)] = {}


class Origin(Struct, frozen=True, array_like=True):
    """How an operator finds an engine's process."""

    served_name: Label = ""  # the model's, in the engine's API
    host: Label = ""
    pid: Count = 0  # in its own container


class Allocation(Struct, array_like=True):
    handle: Annotated[bytes, Meta(min_length=64, max_length=64)]
    size_bytes: Count


class CudaExport(Struct, array_like=True):
    device_uuid: Digest
    allocations: Annotated[list[Allocation], Meta(max_length=MAX_ALLOCATIONS)]
    probe: Allocation
    num_blocks: Count
    # Rows of int64: allocation, offset, block stride, length.
    regions: Annotated[list[bytes], PerGroup]


class Message(Struct, tag=True, array_like=True):
    pass


# Requests


class Hello(Message):
    """Ask for the server's epoch and settings. It is the one request that needs no secret."""


class Register(Message):
    """Open a session. Without a route, the session only looks up."""

    label: Label
    engine: Label
    route: Route | None = None
    rank: Count = 0
    block_bytes: Annotated[tuple[Count, ...], PerGroup] = ()
    cuda: CudaExport | None = None
    runs_dma: bool = False  # the client does, so its writes may land even after its death
    engine_report: EngineReport | None = None  # from an engine's scheduler
    engine_ranks: Count = 0  # on all hosts; from a worker of an engine that may have several
    origin: Origin = Origin()


class Describe(Message):
    """Replace what an engine has said of itself."""

    engine_report: EngineReport


class Tally(Message):
    """What an engine has learned of its requests since its last tally, for the status."""

    # A lookup's ticket, and the tokens of that prompt that the engine's own cache served.
    own_hits: Annotated[list[tuple[Count, Count]], Meta(max_length=MAX_OWN_HITS)] = []
    uncached_requests: dict[UncachedReason, Count] = {}


class Spared(Message):
    """How long an engine would have taken to compute what it has loaded since it last told."""

    prefill_s: Seconds
    l2_share: Annotated[float, Meta(ge=0, le=1)]  # of those tokens
    l2_wait_s: Seconds  # that their lookups spent on L2


class Probe(Message):
    """Run the route's test copy."""


class Unregister(Message):
    """Answered once the server has stopped copying for this session and let go of its memory.

    The leases that the client itself reads or writes stay until it releases them or its lock goes.
    """


class Heartbeat(Message):
    """Ask whether the server still answers, and still knows this session."""


class Lookup(Message):
    """Ask how many leading chunks of a prompt are cached. It takes no lease."""

    namespace: Namespace
    keys: Keys
    repeated: bool = False  # asked before, so left out of the hit rate
    wait_s: Annotated[float, Meta(ge=0, le=MAX_LOOKUP_WAIT_S)] = 0.0  # for announced stores
    prefill_tokens_per_s: TokensPerS = 0.0
    own_tokens: Count = 0  # about as many as the engine's own cache has; given with that speed
    ticket: Count = 0  # under which a `Tally` will tell of the engine's own hit
    is_held: bool = False  # the engine will store this prompt late, or never
    explain: bool = False  # whether the answer should give its `misses`


class Store(Message):
    """Ask for space to write. The prefix ends with the last key, and each group offers `chunks`."""

    namespace: Namespace
    keys: Keys
    chunks: Annotated[list[Chunks], PerGroup]
    prompt_len: Count
    save_decode_cache: bool = False
    retentions: Retentions = []


class Announce(Message):
    """This store is about to come, so a lookup that may wait should wait for it."""

    store: Store


class Retain(Message):
    """Evict what there is of this prefix last, for a time."""

    namespace: Namespace
    keys: Keys
    retentions: Retentions


class EndRetention(Message):
    name: Label


class Retrieve(Message):
    """Ask for a lease on a prompt's cached prefix, less each group's first `skip_blocks`."""

    namespace: Namespace
    keys: Keys
    skip_blocks: Annotated[list[Count], PerGroup]
    own_tokens: Count = 0  # of the engine's own hit, which do not count as loaded
    prefill_tokens_per_s: TokensPerS = 0.0
    is_lookup: bool = False  # no `Lookup` went before it, so it counts as one


class Copy(Message):
    """Lease as `request` would, and run the server's part of the copy."""

    request: Store | Retrieve
    block_ids: Annotated[list[bytes], PerGroup] = []  # int64; where the server reaches the blocks
    whole: bool = False  # load all of the keys, or else nothing


class Commit(Message):
    """End a store's lease, and publish what was written under it."""

    lease: Id


class Release(Message):
    """End a load's lease, or abandon a store."""

    lease: Id
    used: bool = False  # the bytes were read, so it counts as a retrieve


class Follow(Message):
    """Ask what has left L1 since a position in the feed, and which of some chunks are there."""

    position: Count | None
    group: Annotated[int, Meta(ge=0, lt=MAX_GROUPS)]
    doubted: Annotated[list[tuple[Namespace, Keys]], Meta(max_length=MAX_FOLLOWED)]


class Status(Message):
    pass


class Clear(Message):
    label: Label | None = None  # of the one model to clear
    l2: bool = False


# Replies


class Welcome(Message):
    chunk_tokens: ChunkTokens
    release: Label
    l2_deadline_s: Annotated[float, Meta(ge=0, le=MAX_L2_DEADLINE_S)] = 0.0  # of a lookup
    pool_bytes: Count = 0


class Done(Message):
    """`chunks` were found, committed or cleared."""

    chunks: Count = 0
    l2_chunks: Count = 0  # that a clear deleted there, or that a lookup's hit gained from there
    branch_chunks: Count = 0  # of a lookup: how far full attention alone reaches, if past the hit
    l2_wait_s: Seconds = 0.0  # of a lookup
    # Why the chunks after a lookup's hit missed: each reason, and the chunk before which it ends.
    misses: Annotated[list[tuple[Label, Count]], Meta(max_length=16)] = []


class Reserved(Message):
    """Where to write which chunks. Without any, `lease` is 0 and nothing is held."""

    lease: Id
    chunks: list[Chunks]
    extents: bytes
    unfit_chunks: Count
    headless: bool = False  # the chunks before those on offer are missing


class Found(Message):
    """Where to read a prefix. On a miss `lease` is 0."""

    lease: Id
    chunks: Count
    extents: bytes


class Changes(Message):
    """The keys of entries. `removed` is None if the feed no longer reaches back so far."""

    position: Count
    removed: list[bytes] | None
    present: list[bytes]


class Report(Message):
    status: dict[str, Any]


class Refusal(Message):
    reason: str


Body = (
    Hello
    | Register
    | Describe
    | Tally
    | Spared
    | Probe
    | Unregister
    | Heartbeat
    | Lookup
    | Store
    | Announce
    | Retain
    | EndRetention
    | Retrieve
    | Copy
    | Commit
    | Release
    | Follow
    | Status
    | Clear
)
Answer = Welcome | Done | Reserved | Found | Changes | Report | Refusal


class Request(Struct, array_like=True):
    id: Id  # with 0, only a refusal is sent back
    epoch: Id
    secret: Digest
    session: Id
    body: Raw  # decoded only once the sender has proved access


class Reply(Struct, array_like=True):
    id: Id  # 0 also where the request could not be read
    epoch: Id
    body: Answer
