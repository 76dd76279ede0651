"""What the scheduler's side and its workers tell each other, on vLLM's own channel.

With each step the scheduler's side sends `Jobs`, and each rank answers with its `Progress`. A job
is one load or one store, which every rank carries out for its own part of the KV.
"""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from kvshm.connector.vllm.compat import probes
from kvshm.connector.vllm.hosts import Host, Place
from kvshm.connector.vllm.keys.adapters import Adapter
from kvshm.transport.protocol.messages import Retrieve, Store

Updates = dict[int, int]  # by rank: how often its weights may have changed


@dataclass
class StoreJob:
    number: int
    store: Store
    block_ids: list[list[int]]  # by group
    adapter: Adapter | None


@dataclass
class LoadJob:
    number: int
    request_id: str
    retrieve: Retrieve | None  # None for a load that is known to fail, and must still be reported
    block_ids: list[list[int]]
    tokens: int  # without those of vLLM's own hit
    adapter: Adapter | None


@dataclass(frozen=True)
class ShardShape:
    """The sizes and layout of a rank's shards, which only that rank can see."""

    block_bytes: tuple[int, ...]  # by group
    signature: bytes
    group_numbers: tuple[int, ...]  # vLLM's, for those groups
    replicas: int


@dataclass(frozen=True)
class RankWeights:
    """What a rank knows of the weights in its memory."""

    updates: int = 0  # how often they may have changed; it only rises
    is_original: bool = True  # they are those that the rank started with
    digest: bytes = b""  # empty if none was taken
    gap: str = ""  # why the digest does not cover them all
    is_changing: bool = False  # an update is under way, or they sleep and will not wake the same
    has_files: bool = True  # the files on its host say which weights it started with

    @property
    def has_looked(self) -> bool:
        return bool(self.digest or self.gap)


@dataclass
class Jobs(KVConnectorMetadata):
    """The work of one step."""

    stores: list[StoreJob] = field(default_factory=list)
    loads: list[LoadJob] = field(default_factory=list)
    updates: Updates = field(default_factory=dict)  # that the scheduler knew of when it planned
    hosts: tuple[Host, ...] = ()  # of an engine that has several
    adapters: list[Adapter] = field(default_factory=list)  # that ranks have said they loaded
    wants_shards: bool = False
    idle: bool = False  # the step computes nothing
    is_caching: bool = False  # if not, no further job will come, and the workers leave the server


@dataclass
class Progress(probes.WorkerMetadata):
    """What has happened on the ranks since their last report. A job is listed once for each."""

    failed: list[int] = field(default_factory=list)
    late: list[int] = field(default_factory=list)  # loads that failed, and may still write
    ended: list[int] = field(default_factory=list)
    shards: dict[int, ShardShape] = field(default_factory=dict)  # by rank
    weights: dict[int, RankWeights] = field(default_factory=dict)  # by rank
    adapters: list[Adapter] = field(default_factory=list)  # that ranks have loaded
    problem: str = ""  # why a rank cannot cache
    places: dict[int, Place] = field(default_factory=dict)  # by rank; only those that have changed

    def aggregate(self, other: "Progress") -> "Progress":
        return Progress(
            self.failed + other.failed,
            self.late + other.late,
            self.ended + other.ended,
            self.shards | other.shards,
            self.weights | other.weights,
            self.adapters + other.adapters,
            self.problem or other.problem,
            self.places | other.places,
        )


@dataclass
class Settled:
    """A rank's word that no job of its will commit or write again, but for the `late` loads."""

    late: list[int] = field(default_factory=list)
