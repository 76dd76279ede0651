"""One seed's traffic, served once with a warm kvshm and once with no connector at all."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from tests.simulation import members
from tests.simulation.configs import Layer
from tests.simulation.engine import Engine
from tests.simulation.host import Host
from tests.simulation.serving import CHUNK, FULL, STATE, serve, start

MAX_TOKENS = 128
URGENT = -1  # a priority
_MODELS = [[FULL]] * 3
if configs.RELEASE >= 30:
    _MODELS += [[FULL, Layer("sliding", window=9)], [STATE, FULL]]


class Arrival(NamedTuple):
    step: int
    prompt: list
    new_tokens: int
    priority: int


@dataclass
class Costs:
    passes: int = 0  # of the model
    peak_blocks: int = 0
    preemptions: int = 0
    overtakers: int = 0  # the most that began while a more urgent request waited for a seat
    loads: int = 0


class PlainEngine(Engine):
    """Its scheduler has no connector, and its ranks have no KV to check."""

    weights = 0

    def _add_worker(self, rank, cache_config, layers):
        idle = members.Shortener(configs.make_config(), KVConnectorRole.WORKER, cache_config)
        self.workers.append(idle)


class Workload:
    """Bursts of questions about a few documents. Some are asked several times, as with `n>1`."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.layers, self.seats = rng.choice(_MODELS), rng.choice([2, 4, 8, 32])
        self.spare_blocks = rng.choice([2, 8, 30, 100, 400]) * len(self.layers)
        self.policy = rng.choice(["fcfs", "priority"])
        self.options = {
            "max_tokens": MAX_TOKENS,
            "step_tokens": rng.choice([32, 64, 128]),
            "max_requests": self.seats,
            "async_scheduling": rng.random() < 0.5,
            "sections": {"scheduler_config": {"policy": self.policy}},
        }
        self.documents = [self._text(rng.randint(40, 80)) for _ in range(rng.choice([1, 4, 12]))]
        self.arrivals, step = [], 0
        for _ in range(rng.randint(1, 3)):
            for _ in range(rng.randint(3, 8)):
                self._ask(step, rng.choice([1, 1, 1, 2, 8]), rng.choice([0, 1, 2]))
            self._ask(step + rng.randint(1, 8), 1, URGENT)
            step += rng.randint(5, 40)

    @property
    def prompt_blocks(self):
        """Of the longest document."""
        return max(map(len, self.documents)) // FULL.block_tokens

    def serve_warm(self):
        """kvshm has every document, and vLLM's own cache has none."""
        with Host(random.Random(0), CHUNK, 1 << 20).installed() as host:
            earlier = start(host, self.layers, max_tokens=MAX_TOKENS)
            for document in self.documents:
                serve(earlier, [*document[: len(document) // CHUNK * CHUNK], 0])
            engine = start(host, self.layers, self.spare_blocks, **self.options)
            serve(engine, [0])  # so that the scheduler knows its workers
            return measure(engine, self.arrivals)

    def serve_plain(self, **changes):
        options = self.options | changes
        sections = options.pop("sections") | {"kv_transfer_config": None}
        config = configs.changed(configs.make_config(**options), **sections)
        layers = {f"layers.{number}": layer for number, layer in enumerate(self.layers)}
        engine = PlainEngine(Host(random.Random(0), CHUNK), config, [layers], self.spare_blocks)
        assert engine.scheduler.connector is None
        return measure(engine, self.arrivals)

    def _ask(self, step, copies, priority):
        rng = self.rng
        document = rng.choice(self.documents) if rng.random() < 0.85 else self._text(40)
        prompt = document + self._text(rng.randint(1, 16))
        priority = priority if self.policy == "priority" else 0
        self.arrivals += [
            Arrival(step, prompt, rng.randint(4, 30), priority) for _ in range(copies)
        ]

    def _text(self, tokens):
        return [self.rng.randrange(1, 1000) for _ in range(tokens)]


def measure(engine, arrivals):
    """Serve the arrivals, each in its step, and return what that took."""
    costs, scheduler, step = Costs(), engine.scheduler, 0
    due = sorted(arrivals, key=lambda arrival: arrival.step)
    waiting = {}  # by id, until its first step: a request, and those that have begun before it
    schedule = scheduler.schedule

    def watched_schedule():
        output = schedule()
        costs.passes += bool(output.total_num_scheduled_tokens)
        costs.preemptions += len(output.preempted_req_ids)
        used_blocks = engine.pool.num_gpu_blocks - 1 - engine.pool.get_num_free_blocks()
        costs.peak_blocks = max(costs.peak_blocks, used_blocks)
        begun = [waiting.pop(name)[0] for name in output.num_scheduled_tokens if name in waiting]
        for request, overtakers in waiting.values():
            is_seated = request.status.name == "WAITING_FOR_REMOTE_KVS"  # a load holds a seat
            if request.priority == URGENT and not is_seated:
                overtakers += [each for each in begun if each.priority > URGENT]
                costs.overtakers = max(costs.overtakers, len(overtakers))
        return output

    scheduler.schedule = watched_schedule
    engine.host.seen.clear()
    while due or engine.busy:
        while due and due[0].step <= step:
            _, prompt, new_tokens, priority = due.pop(0)
            number = len(arrivals) - len(due)
            name = f"arrival {number}"
            request = engine.add(name, prompt, new_tokens, priority=priority, arrival_time=number)
            waiting[name] = request, []
        engine.host.pass_time(0.001)
        engine.step()
        step += 1
        assert step < 5000, "the engine hangs"
    engine.check_idle()
    costs.loads = engine.host.seen["loads"]
    return costs
