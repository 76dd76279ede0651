"""What the scheduler and its workers tell each other, on vLLM's own channel."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from kvshm.connector.vllm.compat import probes
from kvshm.transport.protocol.messages import Retrieve, Store

Updates = dict[int, int]  # by rank: how often its weights have been updated


@dataclass
class StoreJob:
    number: int
    store: Store
    block_ids: list[list[int]]  # by group


@dataclass
class LoadJob:
    number: int
    request_id: str
    retrieve: Retrieve | None  # None for a load that is known to fail, and must still be reported
    block_ids: list[list[int]]
    tokens: int  # without those of vLLM's own hit


@dataclass(frozen=True)
class Shard:
    """A rank's part of the namespace, which only that rank can see."""

    block_bytes: tuple[int, ...] = ()  # by group
    signature: bytes = b""
    host: str = ""
    group_numbers: tuple[int, ...] = ()  # vLLM's, for those groups
    replicas: int = 1
    problem: str | None = None


@dataclass
class Jobs(KVConnectorMetadata):
    stores: list[StoreJob] = field(default_factory=list)
    loads: list[LoadJob] = field(default_factory=list)
    updates: Updates = field(default_factory=dict)  # that the scheduler knew of when it planned
    wants_shards: bool = False
    idle: bool = False  # the step computes nothing


@dataclass
class Progress(probes.WorkerMetadata):
    """The lists have a job's number once for each rank."""

    failed: list[int] = field(default_factory=list)
    late: list[int] = field(default_factory=list)  # loads that failed, and may still write
    ended: list[int] = field(default_factory=list)
    shards: dict[int, Shard] = field(default_factory=dict)  # by rank
    updates: Updates = field(default_factory=dict)

    def aggregate(self, other: "Progress") -> "Progress":
        return Progress(
            self.failed + other.failed,
            self.late + other.late,
            self.ended + other.ended,
            self.shards | other.shards,
            self.updates | other.updates,
        )


@dataclass
class Settled:
    """A rank's word that no job of its will commit or write again, but for the `late` loads."""

    late: list[int] = field(default_factory=list)
    updates: Updates = field(default_factory=dict)
