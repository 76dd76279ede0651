"""Which hosts an engine's ranks are on, and whether each has its server. See ../hosts.py."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from kvshm.connector.lookups import Lookups
from kvshm.connector.vllm import hosts
from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.keys.encoding import digest
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import Namespace

log = logging.getLogger(__name__)


class OneHost:
    """The placement of an engine whose ranks are sure to be beside its scheduler."""

    def __init__(self, ranks: int) -> None:
        self.own_ranks = ranks  # how many should be connected to the scheduler's server
        self.hosts: tuple[hosts.Host, ...] = ()  # empty if there is only one
        self.layout: object = None  # `narrow` gives the same answers until this changes
        self.why_away = ""  # why nothing can be cached, though the scheduler has its server
        self.why_private = ""
        self.awaits_reports = False  # whether a request should wait a step for the ranks' word

    def learn(self, places: Mapping[int, hosts.Place]) -> None:
        """Take in what has changed for some ranks."""

    def is_complete(self) -> bool:
        """Whether every rank has its server, as far as the scheduler knows."""
        return True

    def narrow(self, whole: Namespace, content: bytes) -> Namespace:
        """The namespace of the scheduler's host, given one with all of the engine's ranks.

        `content` is the digest of their weights, or empty if those are known by their files.
        """
        return whole

    def wake(self) -> None:
        """A request has come to an idle engine."""

    def end_step(self) -> None:
        """vLLM has scheduled a step."""


class Placement(OneHost):
    """Follows the ranks' reports. While any rank lacks its server, nothing is loaded or stored."""

    def __init__(self, config: manifest.Config, lookups: Lookups, address: Address) -> None:
        parallel = config.parallel_config
        is_known = parallel.nnodes_within_dp > 1  # Ray says nothing of where it puts ranks
        super().__init__(parallel.local_world_size if is_known else 0)
        self._world_size: int = parallel.world_size
        self._report_steps = parallel.pipeline_parallel_size + 2  # until a step's output is in
        self._lookups, self._own_server = lookups, hosts.name_server(address)
        self._places: dict[int, hosts.Place] = {}
        self._own: tuple[int, ...] = ()
        self._all: tuple[tuple[int, ...], ...] = ()
        self._is_complete = False
        self._judged_epoch: int | None = None  # the scheduler's own, when `_judge` last ran
        self._steps_to_wait = 0

    def learn(self, places: Mapping[int, hosts.Place]) -> None:
        if places:
            self._places |= places
            self._judge()

    def is_complete(self) -> bool:
        if self._own_epoch() != self._judged_epoch:
            self._judge()
        return self._is_complete

    def narrow(self, whole: Namespace, content: bytes) -> Namespace:
        places = [self._places[rank] for rank in sorted(self._places)]
        identities = [it.identity_but_for_weights if content else it.identity for it in places]
        if len(self._all) == 1 and len(set(identities)) == 1:
            self.hosts = ()
            return whole
        # A stage's KV depends on how many layers the earlier ones have, wherever those are.
        sizes = [group.block_bytes for group in whole.groups]
        whole = replace(whole, identity=digest(whole.identity, identities, sizes))
        self.hosts = tuple(hosts.make_host(whole, ranks) for ranks in self._all)
        return self.hosts[self._all.index(self._own)].part_of(whole)

    def wake(self) -> None:
        """Ranks report only in a step, so a server may have returned while the engine was idle."""
        if not self.is_complete() and self._lookups.session:
            self._steps_to_wait, self.awaits_reports = self._report_steps, True

    def end_step(self) -> None:
        self._steps_to_wait = max(0, self._steps_to_wait - 1)
        self.awaits_reports = bool(self._steps_to_wait) and not self.is_complete()

    def _own_epoch(self) -> int | None:
        session = self._lookups.session
        return session.epoch if session else None

    def _judge(self) -> None:
        """Work out the hosts. While a server is away or has just restarted, they stay as known."""
        own_epoch = self._judged_epoch = self._own_epoch()
        if len(self._places) < self._world_size:
            return
        by_server = hosts.ranks_by_server(self._places)
        away = by_server.pop(None, ())
        if not away and own_epoch in by_server:
            self._own, self._all = by_server[own_epoch], tuple(by_server.values())
            self.layout, self.own_ranks = (self._own, self._all), len(self._own)
        self._is_complete = bool(self._all) and not away
        self._note_private()
        if own_epoch is not None:  # else the scheduler's link says what is wrong
            self._note_away(self._explain(away))

    def _explain(self, away: tuple[int, ...]) -> str:
        if not away and not self._all:
            return (
                f"none of its ranks uses the scheduler's server, {self._own_server}; "
                "run the scheduler on a host that has a rank"
            )
        servers = dict.fromkeys(self._places[rank].server for rank in away)
        servers.pop(self._own_server, None)
        if not servers:
            return ""
        ranks = [str(rank) for rank in away if self._places[rank].server in servers]
        return (
            f"no server answers rank {', '.join(ranks)} at {' or '.join(servers)}; start "
            "`kvshm server` on that host, or resume it, and check kvshm.server_urls"
        )

    def _note_away(self, reason: str) -> None:
        if reason and not self.why_away:
            log.warning("kvshm: running uncached: %s", reason)
        elif self.why_away and not reason:
            log.warning("kvshm: every other host has its server again, and caching resumes")
        self.why_away = reason

    def _note_private(self) -> None:
        for rank, place in self._places.items():
            if place.why_private and not self.why_private:
                self.why_private = f"on the host of rank {rank}, {place.why_private}"


def placement_of(config: manifest.Config, lookups: Lookups, address: Address) -> OneHost:
    if hosts.may_span_hosts(config):
        return Placement(config, lookups, address)
    return OneHost(config.parallel_config.world_size)
