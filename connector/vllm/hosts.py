"""An engine whose ranks are on several hosts, each with a server of its own.

Every rank uses its own host's server, and the ranks that reach the same server form a *host*. A
host's entries hold only its own ranks' shards. The scheduler asks only its own server, and plans
each job in its own host's namespace. A worker then moves the job to its host's.

So a hit is a guess about the other hosts. If one of them lacks its part, the load fails, and the
request is recomputed and stored again.
"""

import collections
import math
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from kvshm.connector.vllm.compat import manifest
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import Namespace, Retrieve, Store

Request = TypeVar("Request", Store, Retrieve)


@dataclass(frozen=True)
class Place:
    """What a rank tells its scheduler about where it runs."""

    server: str  # as `name_server` gives it
    epoch: int | None  # of that server, or None while it is away
    identity: bytes  # of the weights and settings that this rank has
    identity_but_for_weights: bytes  # for when those are known by their content
    why_private: str  # if the identities are random, as the settings cannot be known


@dataclass(frozen=True)
class Host:
    """The ranks that share a server, and the shape of their entries."""

    ranks: tuple[int, ...]
    block_bytes: tuple[tuple[int, ...], ...]  # by group, and then for each of `ranks`
    replicas: int

    def part_of(self, namespace: Namespace) -> Namespace:
        """This host's namespace, given the whole engine's or another host's."""
        groups = tuple(
            replace(group, block_bytes=block_bytes, replicas=self.replicas)
            for group, block_bytes in zip(namespace.groups, self.block_bytes, strict=True)
        )
        return Namespace(namespace.identity, namespace.chunk_tokens, groups, self.ranks)


def may_span_hosts(config: manifest.Config) -> bool:
    """False where vLLM starts all of an engine's ranks beside its scheduler."""
    parallel = config.parallel_config
    if parallel.distributed_executor_backend in ("mp", "uni"):
        return bool(parallel.nnodes_within_dp > 1)
    return bool(parallel.world_size > 1)


def launched_node(config: manifest.Config) -> tuple[int, int]:
    """`--node-rank` and `--nnodes` as the user gave them, which compat/patches.py has kept."""
    kept = getattr(config.kv_transfer_config, "kvshm_node", None)
    return kept or (config.parallel_config.node_rank, config.parallel_config.nnodes)


def name_server(address: Address) -> str:
    """A name that tells this host's server from those of other hosts with the same address."""
    return f"{address.url} on {socket.gethostname()}"


def ranks_by_server(places: Mapping[int, Place]) -> dict[int | None, tuple[int, ...]]:
    """The ranks that reach each epoch, lowest first."""
    found = collections.defaultdict(list)
    for rank in sorted(places):
        found[places[rank].epoch].append(rank)
    return {epoch: tuple(ranks) for epoch, ranks in found.items()}


def make_host(whole: Namespace, ranks: tuple[int, ...]) -> Host:
    """Cut some ranks out of the whole engine's namespace. KV that repeats among them is one shard.

    A host may have only a part of a run of ranks that hold the same KV.
    """
    runs = collections.Counter(rank // whole.replicas for rank in ranks)
    block_bytes = tuple(tuple(group.block_bytes[rank] for rank in ranks) for group in whole.groups)
    return Host(ranks, block_bytes, math.gcd(*runs.values()))


def for_rank(request: Request, rank: int, hosts: Sequence[Host]) -> Request:
    """A job's request as a rank must send it. `hosts` is empty for an engine on one host."""
    for host in hosts:
        if rank in host.ranks:
            return replace(request, namespace=host.part_of(request.namespace))
    return request
