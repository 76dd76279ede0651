"""What --chunk-size and save_decode_cache gain and cost when each answer returns in a prompt.

The scheduler, the connector and the server's cache are real, and there is no model. vLLM's own
cache is off, as if other requests had emptied it between any two turns.
"""

import importlib.util
import random

from benchmarks.support import parts
from benchmarks.support.parts import Table

_BLOCK_TOKENS = 16
_TURNS, _FIRST_TOKENS = 30, 2000
_OUTPUT_TOKENS, _RESULT_TOKENS = (20, 200), (20, 200)  # in each turn, at least and at most


def measure(options):
    if not importlib.util.find_spec("vllm"):
        raise parts.Skipped("install vLLM")
    turns = 3 if options.quick else _TURNS
    return [_loop(size, saves, turns) for size in (256, 64, 32) for saves in (False, True)]


def _loop(chunk_tokens, saves_decode, turns):
    from tests.simulation import configs, serving  # isort: skip (it sets vLLM's environment)
    from tests.simulation.host import Host

    rng, computed, new = random.Random(0), 0, 0
    with Host(random.Random(0), chunk_tokens, 1 << 20).installed() as host:
        engine = serving.start(
            host,
            [configs.Layer(block_tokens=_BLOCK_TOKENS)],
            max_tokens=_FIRST_TOKENS + turns * (_OUTPUT_TOKENS[1] + _RESULT_TOKENS[1]),
            step_tokens=2048,
            prefix_caching=False,  # as if each turn met another engine
            settings={"kvshm.save_decode_cache": saves_decode},
        )
        prompt, added = [], _FIRST_TOKENS
        for turn in range(turns):
            prompt += rng.choices(range(1000), k=added)
            before, outputs = engine.computed_tokens, rng.randint(*_OUTPUT_TOKENS)
            request = engine.add(next(serving.names), prompt, outputs)
            serving.run(engine)
            if turn:
                computed += engine.computed_tokens - before - (outputs - 1)
                new += added
            prompt, added = list(request.all_token_ids), rng.randint(*_RESULT_TOKENS)
        entries, stores = host.cache.index.whole_entries, host.seen["commits"]
    return [chunk_tokens, "on" if saves_decode else "off", new, computed, entries, stores]


def tables(result):
    header = ["Chunk size", "save_decode_cache", "New tokens", "Computed", "Entries", "Stores"]
    return [Table("Prompt tokens computed in an agent's turns after the first", header, result)]


def targets(result):
    return []


if __name__ == "__main__":
    parts.main()
