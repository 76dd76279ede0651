import json

import pytest

from kvshm._bench import routes
from kvshm._bench.geometry import LLAMA_8B, Geometry
from kvshm._bench.workload import PagedKV
from kvshm._cli.bench import bench
from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Direction
from kvshm.transport.routes.route import Direct
from tests.support.servers import run_kvshm

SMALL = {"layers": 2, "kv_heads": 1, "tokens": 512, "rounds": 2}


@pytest.fixture
def small_flat_copy(monkeypatch):
    real = routes.FlatCopy
    monkeypatch.setattr(routes, "FlatCopy", lambda threads: real(threads, 1 << 20))


def test_json_has_the_hardware_and_each_route_beside_the_flat_copy():
    done = run_kvshm(
        "bench", "--json", "--model", "SmolLM2-135M", "--layers", 2, "--tokens", 512, "--rounds", 2
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["hardware"]["cores"] >= 1
    assert report["transfer_bytes"] == 512 * 2 * 3 * 64 * 2 * 2
    rows = {row["name"]: row for row in report["results"] if row["memory"] == "cpu"}
    flat = max(r["store_bytes_per_s"]["median"] for name, r in rows.items() if "flat" in name)
    for route in ("mapped", "ring"):
        store = rows[route]["store_bytes_per_s"]
        assert store["samples"] == 2
        assert 0 < store["min"] <= store["median"] <= store["max"]
        assert rows[route]["store_of_flat"] == pytest.approx(store["median"] / flat)


def test_the_table_has_a_line_for_each_route(small_flat_copy, capsys):
    bench(**SMALL)
    lines = capsys.readouterr().out.splitlines()
    assert {"flat", "mapped", "ring"} <= {line.split()[1] for line in lines if line[:3] == "cpu"}


def test_llama_8b_has_pieces_of_64_kib_and_128_kib_a_token():
    assert (LLAMA_8B.piece_bytes, LLAMA_8B.token_bytes) == (64 << 10, 128 << 10)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"model": "gpt-9"}, "choose one of llama-3.1-8b"),
        ({"layers": 0}, "--layers is 0"),
        ({"kv_heads": -1}, "--kv-heads is -1"),
        ({"block_size": 0}, "--block-size is 0"),
        ({"item_bytes": 3}, "give 1, 2 or 4"),
        ({"kv_heads": 1, "head_dim": 1, "block_size": 1}, "--head-dim that 4 divides"),
        ({"block_size": 48}, "multiple of --block-size"),
        ({"chunk_size": 0}, "--chunk-size is 0"),
        ({"tokens": 100}, "multiple of --chunk-size"),
        ({"rounds": 0}, "--rounds is 0"),
        ({"tokens": 1 << 30}, "fewer --tokens"),
    ],
)
def test_bad_geometry_is_refused_with_its_remedy(options, remedy):
    with pytest.raises(Error, match=remedy):
        bench(**options)


def test_a_refusal_is_one_line_without_a_traceback():
    done = run_kvshm("bench", "--layers", 0)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "kvshm: --layers is 0; give 1 or more\n"


@pytest.mark.parametrize("direction", list(Direction))
def test_a_route_that_stops_copying_after_the_warm_up_is_noticed(
    small_flat_copy, monkeypatch, direction
):
    real, calls = Direct.begin, []

    def copy(self, way, *arguments):
        calls.append(way)
        if way is not direction or calls.count(way) <= 2:
            return real(self, way, *arguments)
        return lambda: None

    monkeypatch.setattr(Direct, "begin", copy)
    with pytest.raises(Error, match="mapped returned wrong bytes"):
        bench(**SMALL)


def test_one_wrong_bit_at_the_very_end_is_noticed():
    import torch

    kv = PagedKV(Geometry(3, 2, 8), 64)
    prompt = kv.fresh_prompt(64)
    layers = [layer.view(torch.uint8) for layer in kv.layers]
    for layer in layers:
        layer[prompt.destinations] = layer[prompt.sources]
    kv.check(prompt, "a right copy")
    layers[-1][prompt.destinations[-1], -1, -1, -1] ^= 1
    with pytest.raises(Error, match="wrong bytes in layer 2"):
        kv.check(prompt, "a wrong copy")
