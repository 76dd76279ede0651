"""A request trace through vLLM's scheduler and its own cache: hits with eager and lazy stores.

The scheduler, the connector and the server's cache are real, and there is no model. A chunk of the
trace becomes one of 8 tokens, and answers shrink alike. A step computes 16 chunks, and 16 requests
are in the engine at any time.
"""

import importlib.util
import random

from benchmarks import trace
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target

_CHUNK_TOKENS, _CHUNK_BLOCKS, _CHUNK_BYTES = 8, 2, 64
_POOL_CHUNKS = 3000  # in vLLM
_REQUESTS_AT_ONCE = 16
_CASES = ("as_the_pool", "as much as vLLM", 1.5), ("everything", "everything", 0.95)


def measure(options):
    if not options.trace or not importlib.util.find_spec("vllm"):
        raise parts.Skipped("install vLLM, and give --trace PATH")
    requests = trace.read(options.trace, 300 if options.quick else None)
    every_chunk = len({chunk for request in requests for chunk in request.chunks})
    rates = {
        name: {way: _hit_rate(requests, l1_chunks, way == "lazy") for way in ("eager", "lazy")}
        for name, l1_chunks in (("as_the_pool", _POOL_CHUNKS), ("everything", 2 * every_chunk))
    }
    return {"requests": len(requests), **rates}


def _hit_rate(requests, l1_chunks, lazy):
    """The share of the prompts' tokens that vLLM was spared. Tokens computed twice count twice."""
    from tests.simulation import serving  # isort: skip (it sets vLLM's environment)
    from tests.simulation.host import Host

    shrink = trace.CHUNK_TOKENS // _CHUNK_TOKENS
    lengths = (len(each.chunks) + each.output_length // trace.CHUNK_TOKENS for each in requests)
    longest_blocks = (max(lengths) + 2) * _CHUNK_BLOCKS
    answer_tokens = 0
    with Host(random.Random(0), _CHUNK_TOKENS, l1_chunks * _CHUNK_BYTES).installed() as host:
        engine = serving.start(
            host,
            spare_blocks=_POOL_CHUNKS * _CHUNK_BLOCKS - longest_blocks,
            max_tokens=longest_blocks * _CHUNK_TOKENS // _CHUNK_BLOCKS,
            step_tokens=16 * _CHUNK_TOKENS,
            max_requests=_REQUESTS_AT_ONCE,
            prefix_caching=True,
            settings={"kvshm.lazy_offload": lazy},
        )
        for request in requests:
            tokens = [number for number in request.chunks for _ in range(_CHUNK_TOKENS)]
            new_tokens = 1 + request.output_length // shrink
            engine.add(next(serving.names), [*tokens, 0], new_tokens)  # vLLM computes the last
            answer_tokens += new_tokens
            serving.run(engine, lambda: len(engine.scheduler.requests) < _REQUESTS_AT_ONCE)
            engine.jobs.clear()
        while engine.busy:
            host.pass_time(0.001)
            engine.step()
        engine.check_idle()
    prompt_tokens = sum(len(request.chunks) for request in requests) * _CHUNK_TOKENS
    return 1 - (engine.computed_tokens - answer_tokens) / prompt_tokens


def tables(result):
    title = (
        f"Hit rate of {result['requests']:,} requests, {_REQUESTS_AT_ONCE} at a time, "
        f"with {_POOL_CHUNKS:,} chunks in vLLM"
    )
    rows = [[label, result[name]["eager"], result[name]["lazy"]] for name, label, _ in _CASES]
    return [Table(title, ["L1 holds", "Eager stores", "lazy_offload"], rows)]


def targets(result):
    return [
        Target(
            f"Hits with lazy_offload / with eager stores, if L1 holds {label}",
            result[name]["lazy"] / result[name]["eager"] if result[name]["eager"] else None,
            "at least",
            gain,
        )
        for name, label, gain in _CASES
    ]


if __name__ == "__main__":
    parts.main()
