import json
import random
import subprocess
import sys

import pytest

from benchmarks import report, serving, trace
from benchmarks.support import parts
from benchmarks.support.remote import ROOT
from benchmarks.support.serving_setups import KVSHM, OFFLOADER, PLAIN, SIMPLE_OFFLOADER
from kvshm._bench.figures import summarize


def write_trace(path):
    """Conversations that grow, some past one step of chunked prefill."""
    rng, conversations, lines = random.Random(0), [[] for _ in range(12)], []
    for number in range(60):
        ids = rng.choice(conversations)
        ids += range(number * 10, number * 10 + rng.randrange(1, 8))
        length = len(ids) * trace.CHUNK_TOKENS + rng.randrange(1, trace.CHUNK_TOKENS)
        row = {"input_length": length, "output_length": 300, "hash_ids": [*ids, 1000 + number]}
        lines.append(json.dumps(row))
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("way", ["whole", "pieces"])
def test_a_replay_through_the_server_hits_as_the_reference_lru_does(tmp_path, way):
    path = write_trace(tmp_path / "trace.jsonl")
    prompts = [request.chunks for request in trace.read(path)]
    replay = trace.Replay(64, way)
    try:
        hits = replay.run(path, None)["hits"]
    finally:
        replay.close()
    assert 0 < hits == trace.lru_hits(prompts, 64) < trace.optimum_hits(prompts, 64)


@pytest.mark.parametrize("text", ["", "not JSON", '{"input_length": 512}', "[1]"])
def test_a_file_that_is_no_trace_is_refused(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(parts.Skipped, match="each line needs JSON with input_length"):
        trace.read(tmp_path / "trace")


def test_a_target_without_its_baseline_is_neither_met_nor_missed():
    values = 10, 9.99, parts.ratio({"median": 1}, None)
    verdicts = [parts.Target("", value, "at least", 10).verdict for value in values]
    assert verdicts == ["met", "missed", "not run"]


def serving_result(gpu):
    def row(plain, own, ours):
        values = {PLAIN: plain, serving.OWN: own, KVSHM: ours, OFFLOADER: 40, SIMPLE_OFFLOADER: 25}
        return {name: summarize([value]) for name, value in values.items()}

    rows = {"idle 527": row(90, 10, 20), "busy 527": row(90, 15, 35), "all hits": row(90, 10, 25)}
    rows |= {"gaps": row(4, 4, 4), "gaps 527": row(6, 5, 4.2), "no hits, share": row(1, 1, 0.97)}
    sizes = {"lengths": [527], "edge_lengths": [512], "flat_copy_s_per_token": 10 / 512}
    return sizes | {"gpu": gpu, "rows": rows}


def test_serving_on_a_cpu_is_judged_in_steps_beyond_the_copy():
    found = [(target.value, target.verdict) for target in serving.targets(serving_result(None))]
    assert found == [(0.97, "missed"), (2, "met")]


def test_serving_on_a_gpu_is_judged_against_the_better_offloader():
    found = [(target.value, target.verdict) for target in serving.targets(serving_result("a GPU"))]
    assert found == [(0.8, "met"), (1.4, "missed"), (1, "met"), (1.05, "missed"), (1, "met")]


@pytest.mark.full
@pytest.mark.vllm
@pytest.mark.timeout(1500)
def test_every_part_runs_at_small_sizes(tmp_path):
    results, path = tmp_path / "results.json", write_trace(tmp_path / "trace.jsonl")
    command = [sys.executable, "-m", "benchmarks", "--quick", "--results", results, "--trace", path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(parts.load(results)) >= set(report.PARTS)
