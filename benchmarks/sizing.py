"""The status's `loaded_tokens` at half and twice the pool, beside real replays at those sizes.

A trace goes through vLLM's scheduler with its own cache on, one request at a time. There is no
model, and a chunk of the trace becomes one of 8 tokens. This counts tokens, and times nothing.
"""

import argparse
import random
from pathlib import Path

from benchmarks import trace
from benchmarks.support.parts import Table
from kvshm.server.status.miss_analysis import MULTIPLES

_CHUNK_TOKENS, _CHUNK_BLOCKS, _CHUNK_BYTES = 8, 2, 64
_CHECKED = 0.5, 1, 2  # times the pool
_MOST_ERROR = 0.03


def compare(prompts, own_chunks, pool_chunks, lazy):
    """Return what the status forecasts and what replays load, as shares of the prompts' tokens."""
    tokens = sum(map(len, prompts)) * _CHUNK_TOKENS
    statuses = {
        times: _status_after(prompts, own_chunks, int(times * pool_chunks), lazy)
        for times in _CHECKED
    }
    rows = dict(zip(MULTIPLES, statuses[1]["hit_rate_by_size"], strict=True))
    return {
        "hit_tokens": [rows[times]["hit_tokens"] / tokens for times in _CHECKED],
        "loaded_tokens": [rows[times]["loaded_tokens"] / tokens for times in _CHECKED],
        "Replayed": [statuses[times]["loaded_tokens_total"] / tokens for times in _CHECKED],
    }


def _status_after(prompts, own_chunks, l1_chunks, lazy):
    from tests.simulation import serving  # isort: skip (it sets vLLM's environment)
    from tests.simulation.host import Host

    longest_blocks = (max(map(len, prompts)) + 1) * _CHUNK_BLOCKS
    with Host(random.Random(0), _CHUNK_TOKENS, l1_chunks * _CHUNK_BYTES).installed() as host:
        engine = serving.start(
            host,
            spare_blocks=own_chunks * _CHUNK_BLOCKS - longest_blocks,
            max_tokens=longest_blocks * _CHUNK_TOKENS // _CHUNK_BLOCKS,
            step_tokens=16 * _CHUNK_TOKENS,
            prefix_caching=True,
            settings={"kvshm.lazy_offload": lazy},
        )
        for chunks in prompts:
            tokens = [number for number in chunks for _ in range(_CHUNK_TOKENS)]
            engine.add(next(serving.names), [*tokens, 0], 1)  # vLLM always computes the last
            serving.run(engine)
            engine.jobs.clear()
        return host.server.service.status()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--own", type=int, default=2000, help="vLLM's cache, in chunks")
    parser.add_argument("--capacity", type=int, default=4000, help="L1, in chunks")
    parser.add_argument("--requests", type=int, help="replay only the first so many")
    parser.add_argument("--lazy", action="store_true", help="with lazy_offload")
    options = parser.parse_args()
    prompts = [request.chunks for request in trace.read(options.trace, options.requests)]
    shares = compare(prompts, options.own, options.capacity, options.lazy)
    title = (
        f"{options.trace.name}: {len(prompts):,} requests, {options.own:,} chunks in vLLM and "
        f"{options.capacity:,} in L1, {'lazy' if options.lazy else 'eager'} stores"
    )
    rows = [[name, *(f"{share:.4f}" for share in row)] for name, row in shares.items()]
    print(Table(title, ["Times the pool", *_CHECKED], rows).markdown())
    pairs = zip(shares["loaded_tokens"], shares["Replayed"], strict=True)
    error = max(abs(told - real) for told, real in pairs)
    print(f"\nThe largest error is {error:.4f}, against a target of at most {_MOST_ERROR}.")
    raise SystemExit(error > _MOST_ERROR)


if __name__ == "__main__":
    main()
