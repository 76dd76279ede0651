"""The real `Service` of the simulation, over a pool that is a plain array."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from kvshm.server.assembly import assemble
from kvshm.server.config import Config
from kvshm.server.runtime import ServerRuntime
from kvshm.shm_layout.arena import EXTENT
from kvshm.shm_layout.key import SERVER
from kvshm.transport.protocol import messages as m

POISON = -1
_EXPECTED_REFUSALS = "the copy failed", m.NO_SESSION


class Server:
    """One run of it."""

    def __init__(self, host, epoch):
        self.host, self.epoch = host, epoch
        self.l1 = np.full(host.l1_bytes, POISON, np.int8)
        self.pool = SimpleNamespace(address=self.l1.ctypes.data, ready_bytes=host.l1_bytes)
        pinner = SimpleNamespace(pinned_bytes=0, failure=None)
        l1 = SimpleNamespace(
            pool=self.pool, capacity_bytes=host.l1_bytes, pinner=pinner, start_pinning=None
        )
        config = Config(1, chunk_size=host.chunk_tokens, eviction_policy=host.eviction_policy)
        config = replace(config, is_size_given=False, kept_bytes=host.l1_bytes)  # under any minimum
        runtime = ServerRuntime(
            lambda work: work(), lambda: host.now, host.open_server_lane, host.routes
        )
        self.service = assemble(config, self, l1, runtime)
        self.service.grow()

    @property
    def answers(self):
        return self.host.server is self and self.host.answers

    def is_alive(self, holder):
        """As the key segment's locks would say."""
        if holder == SERVER:
            return self.host.server is self
        return any(each.id == holder for each in self.host.sessions)

    def handle(self, number, body, request_id, deliver):
        host, request = self.host, body.request if isinstance(body, m.Copy) else body
        index = self.service.cache.index
        if (
            isinstance(request, m.Retrieve)
            and index.entries
            and host.rng.random() < host.eviction_rate
        ):
            index.drop(host.rng.choice([*index.entries.values()]))
        if isinstance(body, m.Commit):
            self._check_commit(self.service.sessions.find(number), body.lease)

        def respond(answer):
            refused = isinstance(answer, m.Refusal)
            if refused and not any(reason in answer.reason for reason in _EXPECTED_REFUSALS):
                host._faults.append(f"the server refused {body}: {answer.reason}")
            if isinstance(answer, m.Found):
                host.seen["evictions before a load"] += answer.chunks * m.KEY_BYTES < len(
                    request.keys
                )
            if request_id or refused:
                deliver(m.Reply(request_id, self.epoch, answer))

        self.service.handle(number, body, respond)

    def _check_commit(self, peer, number):
        if held := peer.leases.get(number):
            parts = [self.l1[at : at + size] for at, size in EXTENT.iter_unpack(held.lease.extents)]
            payload = b"".join(part.tobytes() for part in parts)
            self.host.check_commit(held.store, peer.rank, held.lease.chunks, payload)
            self.host.seen["commits"] += 1
