"""Real `vllm serve` under load, with each cache: first tokens, gaps, bursts and throughput.

Every engine keeps vLLM's prefix cache on, as users do. It is emptied before each turn, so that a
hit must come from the engine's other cache. The engine that has no other gives two columns: "no
cache" once its own has been emptied, and "vLLM's own hit" if not. A turn that does not hit as it
should is an error. Without a GPU, the model and the work are scaled down.
"""

import contextlib
import importlib.metadata
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.support import parts
from benchmarks.support import serving_setups as setups
from benchmarks.support.parts import Table, Target, ratio
from benchmarks.support.servers import LMCACHE_PYTHON, NO_LMCACHE
from benchmarks.support.serving_setups import CHUNK_TOKENS, KVSHM, LMCACHE, PLAIN, TAIL_TOKENS
from kvshm._bench.figures import digits, spread, summarize
from kvshm._bench.flat import FlatCopy, FlatDma

OWN = "vLLM's own hit"
_OFFLOADERS = setups.OFFLOADER, setups.SIMPLE_OFFLOADER
_BATCH_PROMPT_TOKENS = 512 + TAIL_TOKENS
_FEW_ROUNDS = 4  # one in so many is run where turns are slow and no target rests on them
_REST_S = 0.03  # before a turn, for the work that the one before has left


def measure(options):
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise parts.Skipped("it needs vLLM: make .venv/.vllm, or .venv-gpu/.vllm") from None
    scale = setups.ON_CPU if "cpu" in version else setups.ON_GPU
    scale, samples, notes = scale.quick() if options.quick else scale, {}, []
    with tempfile.TemporaryDirectory() as model:
        scale.write_model(Path(model))
        for names in scale.groups:
            if LMCACHE in names and not LMCACHE_PYTHON.exists():
                notes.append(NO_LMCACHE)
                continue
            try:
                measured = _measure_group(names, scale, model)
            except Exception as error:
                if PLAIN in names or KVSHM in names:
                    raise
                parts.say(f"    {error}")  # the others' figures are still worth having
                notes.append(f"{names[0]} failed: {str(error).splitlines()[0]}")
                continue
            for row, by_name in measured.items():
                samples.setdefault(row, {}).update(by_name)
    seconds = samples["no hits"]
    samples["no hits, share"] = {  # within each round, so that the machine's mood cancels out
        name: [plain / own for plain, own in zip(seconds[PLAIN], each, strict=False)]
        for name, each in seconds.items()
    }
    return {
        "scale": scale.name,
        "gpu": torch.cuda.get_device_name() if scale.on_gpu else None,
        "vllm": version,
        "notes": notes,
        "lengths": scale.prompt_lengths,
        "edge_lengths": scale.edge_lengths,
        "streams": scale.streams,
        "burst": [scale.burst_requests, scale.burst_prefix_tokens],
        "batch": [scale.batch_requests, scale.output_tokens],
        "flat_copy_s_per_token": scale.token_bytes / _flat_bytes_per_s(scale),
        "rows": {
            row: {name: summarize(each) for name, each in by_name.items()}
            for row, by_name in samples.items()
        },
    }


def _flat_bytes_per_s(scale):
    if scale.on_gpu:
        dma = FlatDma()
        return statistics.median(dma.bytes_per_s()[1] for _ in range(5))
    copy = FlatCopy(1)
    return statistics.median(copy.bytes_per_s(1) for _ in range(5))


def _measure_group(names, scale, model):
    with contextlib.ExitStack() as stack:
        parts.say(f"    starting {' and '.join(names)}")
        engines = {name: setups.start_engine(stack, name, scale, model) for name in names}
        for engine in engines.values():
            engine.wait_until_ready()
        return _Contest(engines, scale).run()


class _Contest:
    """Engines that take turns at the same requests. A turn returns its samples for each row."""

    def __init__(self, engines, scale):
        self._engines, self._scale, self._samples = engines, scale, {}
        self._random = random.Random(0)  # so that every group of engines gets the same prompts
        is_judged = scale.on_gpu or KVSHM in engines
        self._thinning = 1 if is_judged else _FEW_ROUNDS

    def run(self):
        scale, warm_up = self._scale, self._prompts(2, _BATCH_PROMPT_TOKENS)
        for engine in self._engines.values():
            engine.ask_together(warm_up, scale.output_tokens)
        for length in scale.prompt_lengths:
            parts.say(f"    first tokens at {length}")
            prompts = self._prompts(scale.arrivals, length)
            self._fill_caches(prompts)
            self._compare(partial(self._when_idle, prompts))
            self._compare(partial(self._beside_streams, prompts))
        parts.say("    streams alone, bursts and throughput")
        self._take_turns(self._engines, self._streams_alone, scale.rounds)
        (prefix,) = self._prompts(1, scale.burst_prefix_tokens)
        self._fill_caches([prefix + self._prompts(1, TAIL_TOKENS)[0]])
        self._compare(partial(self._burst, prefix))
        batch = self._prompts(scale.batch_requests, _BATCH_PROMPT_TOKENS)
        self._fill_caches(batch)
        self._compare(partial(self._batch, "all hits", batch))
        self._take_turns(self._engines, self._batch_of_misses, scale.rounds_without_hits)
        return self._samples

    # The turns

    def _when_idle(self, prompts, name):
        engine = self._prepared(name)
        replies = [engine.ask_together([prompt], 1)[0] for prompt in prompts]
        self._check(name, replies, len(prompts[0]))
        return {f"idle {len(prompts[0])}": [reply.first_token_s for reply in replies]}

    def _beside_streams(self, prompts, name):
        replies, gaps = self._prepared(name).ask_beside_streams(prompts, self._stream_prompts())
        length = len(prompts[0])
        self._check(name, replies, length)
        return {f"busy {length}": [r.first_token_s for r in replies], f"gaps {length}": gaps}

    def _streams_alone(self, name):
        return {"gaps": self._prepared(name).ask_beside_streams([], self._stream_prompts())[1]}

    def _burst(self, prefix, name):
        suffixes = self._prompts(self._scale.burst_requests, 40)
        prompts = [prefix + suffix for suffix in suffixes]
        replies = self._prepared(name).ask_together(prompts, self._scale.output_tokens)
        if name != PLAIN:  # where all but the first may hit in vLLM's own cache
            self._check(name, replies, len(prefix))
        first_tokens = [reply.first_token_s for reply in replies]
        return {"burst first": first_tokens, "burst all": [_seconds_for_all(replies)]}

    def _batch(self, row, prompts, name, hits=True):
        replies = self._prepared(name).ask_together(prompts, self._scale.output_tokens)
        self._check(name, replies, len(prompts[0]) if hits else 0)
        return {row: [_seconds_for_all(replies)]}

    def _batch_of_misses(self, name):
        prompts = self._prompts(self._scale.batch_requests, _BATCH_PROMPT_TOKENS)
        return self._batch("no hits", prompts, name, hits=False)

    # Taking turns

    def _compare(self, turn):
        """Time the turn with no cache, and then with each kind of hit."""
        if PLAIN in self._engines:  # which also leaves the prompts in its own cache
            self._take_turns([PLAIN], turn, max(1, self._scale.rounds // 8))
        hitting = [OWN if name == PLAIN else name for name in self._engines]
        self._take_turns(hitting, turn, self._scale.rounds)

    def _take_turns(self, names, turn, rounds):
        turns = {name: partial(turn, name) for name in names}
        for name, outcomes in parts.take_turns(turns, max(1, rounds // self._thinning)).items():
            for outcome in outcomes:
                for row, values in outcome.items():
                    self._samples.setdefault(row, {}).setdefault(name, []).extend(values)

    def _fill_caches(self, prompts):
        for name, engine in self._engines.items():
            if name != PLAIN:
                engine.ask_together(prompts, 2)

    def _prepared(self, name):
        engine = self._engines[PLAIN if name == OWN else name]
        engine.step()
        if name != OWN:
            engine.forget()
        time.sleep(_REST_S)
        return engine

    def _check(self, name, replies, cached_tokens):
        least = 0 if name == PLAIN else cached_tokens // CHUNK_TOKENS * CHUNK_TOKENS
        hits = [reply.cached_tokens for reply in replies]
        if min(hits) < least or (not least and max(hits)):
            raise RuntimeError(f"with {name}, requests hit {hits} tokens, and not {least} each")

    def _stream_prompts(self):
        return self._prompts(self._scale.streams, 12)

    def _prompts(self, count, length):
        return [self._random.choices(range(10, 1000), k=length) for _ in range(count)]


def _seconds_for_all(replies):
    return max(r.token_times[-1] for r in replies) - min(r.sent_at for r in replies)


def tables(result):
    rows, lengths, streams = result["rows"], result["lengths"], result["streams"]
    names = list(rows["all hits"])

    def table(title, first_column, lines):
        cells = [
            [label, *(show(rows[row][name]) if name in rows[row] else None for name in names)]
            for label, row, show in lines
        ]
        return Table(title, [first_column, *names], cells)

    def ms(summary):
        return spread(summary, 1e3)

    def gap(summary):
        return f"{digits(summary['median'] * 1e3)} / {digits(summary['p99'] * 1e3)}"

    def rate(summary):
        return requests * (_BATCH_PROMPT_TOKENS + output_tokens) / summary["median"]

    requests, output_tokens = result["batch"]
    setup = [result["scale"], f"vLLM {result['vllm']} on {result['gpu'] or 'a CPU'}, dummy weights"]
    return [
        Table("Serving", ["Set-up"], [[line] for line in setup + result["notes"]]),
        table(
            "First token on an idle engine: ms, median (quartiles)",
            "Prompt",
            [(length, f"idle {length}", ms) for length in lengths],
        ),
        table(
            f"First token beside {streams} decoding streams: ms, median (quartiles)",
            "Prompt",
            [(length, f"busy {length}", ms) for length in lengths],
        ),
        table(
            "The gap between those streams' tokens: ms, median / p99",
            "Arriving prompts",
            [("None", "gaps", gap), *((length, f"gaps {length}", gap) for length in lengths)],
        ),
        table(
            "{} requests at once over one prefix of {} tokens: ms".format(*result["burst"]),
            "",
            [("First token", "burst first", ms), ("The last reply's end", "burst all", ms)],
        ),
        table(
            f"Throughput: {requests} requests at once, each of {_BATCH_PROMPT_TOKENS} tokens in "
            f"and {output_tokens} out",
            "",
            [
                ("The same prompts again, tokens a second", "all hits", rate),
                ("New prompts, tokens a second", "no hits", rate),
                ("New prompts, share of no cache", "no hits, share", spread),
            ],
        ),
    ]


def targets(result):
    return _gpu_targets(result) if result["gpu"] else _cpu_targets(result)


def _cpu_targets(result):
    rows = result["rows"]
    share = rows["no hits, share"][KVSHM]["median"]
    found = [Target("Serving: throughput with no hits / no cache", share, "at least", 0.98)]
    for tokens in result["edge_lengths"]:
        first, gaps = (rows[f"{row} {tokens + TAIL_TOKENS}"] for row in ("busy", "gaps"))
        late_s = first[KVSHM]["median"] - first[OWN]["median"]
        steps = (late_s - tokens * result["flat_copy_s_per_token"]) / gaps[OWN]["median"]
        what = f"Serving: steps from {OWN} of {tokens} to kvshm's, beside streams, less a flat copy"
        found.append(Target(what, steps, "at most", 2))
    return found


def _gpu_targets(result):
    rows, found = result["rows"], []

    def of_offloaders(row):
        theirs = [rows[row][name] for name in _OFFLOADERS if name in rows[row]]
        return ratio(rows[row][KVSHM], min(theirs, key=lambda s: s["median"], default=None))

    for length in result["lengths"]:
        for load in "idle", "busy":
            what = f"Serving: first token at {length}, {load} / the better offloader"
            found.append(Target(what, of_offloaders(f"{load} {length}"), "at most", 1))
    what = "Serving: time for a batch of hits / the better offloader"
    found.append(Target(what, of_offloaders("all hits"), "at most", 1))
    gap_rows = ["gaps", *(f"gaps {length}" for length in result["lengths"])]
    worst_gap = max(ratio(rows[row][KVSHM], rows["gaps"][PLAIN]) for row in gap_rows)
    found.append(
        Target("Serving: the streams' worst median gap / no cache", worst_gap, "at most", 1.02)
    )
    for tokens in result["edge_lengths"]:
        first = rows[f"idle {tokens + TAIL_TOKENS}"]
        late_s = first[KVSHM]["median"] - first[OWN]["median"]
        copies = late_s / (tokens * result["flat_copy_s_per_token"])
        what = f"Serving: flat copies from {OWN} of {tokens} to kvshm's, idle"
        found.append(Target(what, copies, "at most", 1.1))
    return found


if __name__ == "__main__":
    parts.main()
