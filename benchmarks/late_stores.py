"""A request trace through vLLM's scheduler and its own cache: hits with eager and lazy stores.

The scheduler, the connector and the server's cache are real, and there is no model. A chunk of the
trace becomes one of 8 tokens, a step computes 16 of them, and requests come one at a time.
"""

import importlib.util
import random

from benchmarks import trace
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target

_CHUNK_TOKENS, _CHUNK_BLOCKS, _CHUNK_BYTES = 8, 2, 64
_POOL_CHUNKS = 3000  # in vLLM, and again in L1


def measure(options):
    if not options.trace or not importlib.util.find_spec("vllm"):
        raise parts.Skipped("install vLLM, and give --trace PATH")
    prompts = [r.chunks for r in trace.read(options.trace, 300 if options.quick else None)]
    rates = {way: _hit_rate(prompts, lazy=way == "lazy") for way in ("eager", "lazy")}
    return {"requests": len(prompts), **rates}


def _hit_rate(prompts, lazy):
    from tests.simulation import serving  # isort: skip (it sets vLLM's environment)
    from tests.simulation.host import Host

    longest_blocks = (max(map(len, prompts)) + 1) * _CHUNK_BLOCKS
    computed_tokens = 0
    with Host(random.Random(0), _CHUNK_TOKENS, _POOL_CHUNKS * _CHUNK_BYTES).installed() as host:
        engine = serving.start(
            host,
            spare_blocks=_POOL_CHUNKS * _CHUNK_BLOCKS - longest_blocks,
            max_tokens=longest_blocks * _CHUNK_TOKENS // _CHUNK_BLOCKS,
            step_tokens=16 * _CHUNK_TOKENS,
            prefix_caching=True,
            settings={"kvshm.lazy_offload": lazy},
        )
        for chunks in prompts:
            tokens = [number for number in chunks for _ in range(_CHUNK_TOKENS)]
            before = engine.computed_tokens
            engine.add(next(serving.names), [*tokens, 0], 1)  # vLLM always computes the last
            serving.run(engine)
            engine.jobs.clear()
            computed_tokens += engine.computed_tokens - before - 1
        engine.check_idle()
    return 1 - computed_tokens / (sum(map(len, prompts)) * _CHUNK_TOKENS)


def tables(result):
    title = (
        f"Hit rate of {result['requests']:,} requests, with two pools of {_POOL_CHUNKS:,} chunks"
    )
    return [Table(title, ["Eager stores", "lazy_offload"], [[result["eager"], result["lazy"]]])]


def targets(result):
    gain = result["lazy"] / result["eager"] if result["eager"] else None
    return [Target("Hits with lazy_offload / with eager stores", gain, "at least", 1.5)]


if __name__ == "__main__":
    parts.main()
