"""What the scheduler and its workers tell each other, on vLLM's own channel."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvshm.transport.messages import Retrieve, Store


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


@dataclass(frozen=True)
class Shard:
    """A rank's part of the namespace, which only that rank can see."""

    block_bytes: tuple[int, ...] = ()  # by group
    signature: bytes = b""
    host: str = ""
    problem: str | None = None


@dataclass
class Jobs(KVConnectorMetadata):
    stores: list[StoreJob] = field(default_factory=list)
    loads: list[LoadJob] = field(default_factory=list)
    wants_shards: bool = False
    idle: bool = False  # the step computes nothing


@dataclass
class Progress(KVConnectorWorkerMetadata):
    ended: list[int] = field(default_factory=list)  # a job's number, once for each rank
    shards: dict[int, Shard] = field(default_factory=dict)  # by rank

    def aggregate(self, other: "Progress") -> "Progress":
        return Progress(self.ended + other.ended, self.shards | other.shards)
