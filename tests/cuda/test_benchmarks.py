"""The benchmarks run, and check their own copies. No figure here is a measurement."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from benchmarks.support import parts
from kvshm._bench.figures import summarize
from tests.cuda import stand_in

pytestmark = pytest.mark.cuda


def judged_values(output):
    """Return each target's figure, having checked that its verdict follows from that figure."""
    rows = re.findall(r"\| ([\d.,]+) \| (at least|at most|under) ([\d.]+) \| (\w+) \|", output)
    values = []
    for figure, relation, limit, verdict in rows:
        values.append(float(figure.replace(",", "")))
        assert values[-1] > 0
        if values[-1] != float(limit):  # the printed figure is rounded
            is_met = (values[-1] > float(limit)) == (relation == "at least")
            assert verdict == ("met" if is_met else "missed"), figure
    return values


@pytest.mark.stand_in
def test_the_gpu_benchmark_reports_no_bandwidth_on_the_stand_in(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu"])
    monkeypatch.setattr(gpu.torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit) as exit_:
        gpu.main()
    out, err = capsys.readouterr()
    assert (exit_.value.code, out) == (parts.SKIPPED_STATUS, "") and "real GPU" in err


def test_the_gpu_benchmark_takes_every_turn_and_finds_its_bytes_whole():
    product = gpu.MatrixProduct("cpu" if stand_in.active() else "cuda", side=64, repeats=20)
    results = gpu.measure(32 << 20, (16, 2048), 1, product)
    assert {kib: [s["samples"] for s in row.values()] for kib, row in results.items()} == {
        16: [1] * 8,
        2048: [1] * 8,
    }
    assert [len(table.rows) for table in gpu.tables(results)] == [6, 2, 3]


@pytest.mark.full
def test_the_gpu_benchmark_takes_every_route_and_finds_its_bytes_whole():
    rates, targets = gpu.route_tables(gpu.measure_routes(32 << 20, 1))
    assert [row[0] for row in rates.rows[::3]] == ["cuda_ipc", "mapped", "ring"]
    assert len(targets.rows) == 9


@pytest.mark.full
@pytest.mark.timeout(300)
def test_the_pipeline_benchmark_gives_a_verdict_on_every_row():
    command = [sys.executable, "-m", "benchmarks.pipeline", "--quick", "--released", sys.executable]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert len(judged_values(output)) == 18 and "not a GPU" in output


def test_the_target_is_judged_by_the_worst_of_the_large_pieces():
    def row(store, load, both):
        values = {"store": store, "load": load, "both": both, "alone": 2, "beside": 3}
        values |= {"flat store": 100, "flat load": 100, "flat both": 200}
        return {name: summarize([value]) for name, value in values.items()}

    results = {32: row(10, 10, 10), 64: row(96, 94, 198), 2048: row(99, 99, 100)}
    _, slowdowns, targets = gpu.tables(results)
    assert [(r[1], r[3]) for r in targets.rows] == [
        (0.96, "met"),
        (0.94, "missed"),
        (0.5, "missed"),
    ]
    assert slowdowns.rows[0] == [32, 1.5]


def test_the_planning_benchmark_submits_its_ten_thousand_pieces():
    command = [sys.executable, "-m", "benchmarks.planning", "--quick"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "25 layers apart" in output and "layers adjacent" in output
    medians = [float(each) for each in re.findall(r"\| ([\d.]+) \(", output)]
    assert judged_values(output) == [pytest.approx(max(medians), rel=0.02)], "the slowest case"
