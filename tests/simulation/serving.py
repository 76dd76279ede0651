"""Start a simulated engine, and serve single requests on it."""

import itertools

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from kvshm.transport.protocol.messages import KEY_BYTES
from tests.simulation.configs import Layer
from tests.simulation.engine import Engine

CHUNK = 8
PROMPT = list(range(1, 36))  # four chunks and a bit
FULL, STATE = Layer(), Layer("recurrent", padded_bytes=32)
several_groups = pytest.mark.skipif(configs.RELEASE < 30, reason="they are cached from 0.30")
names = map(str, itertools.count())


def start(host, layers=(FULL,), spare_blocks=200, sections=None, draft=None, **options):
    config = configs.changed(configs.make_config(**options), **sections or {})
    if draft:
        config = configs.speculating(config, draft)
    if draft not in (None, "ngram") and not any(layer.is_draft for layer in layers):
        layers = [*layers, Layer(is_draft=True)]
    named = {f"layers.{number}": layer for number, layer in enumerate(layers)}
    return Engine(host, config, [named] * config.parallel_config.world_size, spare_blocks)


def run(engine, until=None):
    for _ in range(500):
        if until() if until else not engine.busy:
            return
        engine.host.pass_time(0.001)
        engine.step()
    raise AssertionError("the engine hangs")


def serve(engine, prompt=PROMPT, *arguments, **options):
    """Return the tokens that it hit."""
    engine.jobs.clear()
    engine.add(next(names), prompt, *arguments, **options)
    run(engine)
    engine.check_idle()
    return sum(len(job.retrieve.keys) // KEY_BYTES * CHUNK for job in loads(engine))


def serve_and_evict(engine, *arguments, **options):
    """Afterwards vLLM's own cache has lost every prompt, so the next hit must be kvshm's."""
    hit = serve(engine, *arguments, **options)
    evict(engine)
    return hit


def evict(engine):
    engine.pool.evict_blocks({block.block_id for block in engine.pool.blocks if not block.ref_cnt})


def loads(engine):
    return [job for jobs in engine.jobs for job in jobs.loads]


def cached_tokens(host):
    return host.cache.index.whole_entries * CHUNK
