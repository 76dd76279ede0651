"""What every route must do alike."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvshm
from tests.support.memory import shuffled, tokens_of
from tests.support.routes import ROUTES

pytestmark = pytest.mark.parametrize("route", ROUTES)

WAIT_S = 30
LAYOUTS = [
    *({"order": order} for order in ("LBHNC", "LBNHC", "BLHNC", "BLNHC", "LHBNC", "BHLNC")),
    {"block_padding": 24},
    {"order": "BLHNC", "block_padding": 8},
    {"order": "LHNBC", "width": 8},
    {"dtype": torch.uint8, "width": 7},
    {"dtype": torch.float32, "heads": 1, "width": 576},
]


def assert_loads(client, kv, tokens, block_ids, contents):
    expected = kv.expecting(block_ids[: len(contents)], contents)
    assert client.retrieve(tokens, block_ids).result(WAIT_S) == len(contents) * kv.block_size
    assert np.array_equal(kv.read(), expected)


def test_every_layout_loads_exactly_its_blocks_in_another_client(route, server):
    for number, layout in enumerate(LAYOUTS):
        source, target = route.kv(**layout), route.kv(**layout, blocks=70, seed=1)
        tokens, sources = tokens_of(number, 800), shuffled(source, 1, 50)
        with route.client(server, source) as writer, route.client(server, target) as reader:
            assert writer.store(tokens, sources).result(WAIT_S) == 768, layout
            assert reader.lookup(tokens) == 768
            contents = source.contents(sources[:48])
            assert_loads(reader, target, tokens, shuffled(target, 2, 50), contents)


def test_layers_may_lie_elsewhere_in_the_reader(route, server):
    source, target = route.kv(order="BLHNC"), route.kv(order="LHBNC", seed=1)
    tokens, runs = tokens_of(0, 512), [*range(40, 60), *range(3, 15)]
    with route.client(server, source) as writer, route.client(server, target) as reader:
        assert writer.store(tokens, runs).result(WAIT_S) == 512
        assert_loads(reader, target, tokens, shuffled(target, 2, 32), source.contents(runs))


def test_chunks_larger_than_a_slot_and_across_slices_arrive_whole(route, start_server):
    server = start_server(size_gb=1 / 8)
    kv = route.kv(layers=5, heads=3, width=1100, blocks=160)  # 8.06 MiB a chunk
    tokens, sources = tokens_of(0, 2560), shuffled(kv, 1, 160)
    contents = kv.contents(sources)
    with route.client(server, kv) as client:
        assert client.store(tokens, sources).result(WAIT_S) == 2560
        kv.scramble(1)
        assert_loads(client, kv, tokens, shuffled(kv, 2, 160), contents)


def test_a_retrieve_loads_the_shared_prefix_and_a_miss_touches_nothing(route, server):
    kv, tokens = route.kv(), tokens_of(0, 768)
    with route.client(server, kv) as client:
        client.store(tokens, range(48)).result(WAIT_S)
        diverged = [*tokens[:300], 1, *tokens[301:]]
        assert_loads(client, kv, diverged, list(range(48, 96)), kv.contents(range(16)))
        assert_loads(client, kv, tokens[256:], list(range(48, 96)), kv.contents([]))
        assert_loads(client, kv, [], [], kv.contents([]))


def test_a_chunk_that_is_present_is_not_written_again(route, server):
    kv, tokens = route.kv(), tokens_of(0, 768)
    with route.client(server, kv) as client:
        assert client.store(tokens[:512], range(32)).result(WAIT_S) == 512
        first = kv.contents(range(32))
        kv.scramble(1)
        assert client.store(tokens, range(48)).result(WAIT_S) == 256
        assert client.store(tokens, range(48)).result(WAIT_S) == 0
        contents = np.concatenate([first, kv.contents(range(32, 48))])
        assert_loads(client, kv, tokens, list(range(48, 96)), contents)
        moved = {row["direction"]: row["bytes"] for row in client.stats()["transfers"]}
        assert moved == {"store": 48 * kv.block_bytes, "load": 48 * kv.block_bytes}


@pytest.mark.parametrize(("save_decode_cache", "stored"), [(False, 256), (True, 768)])
def test_stores_stop_at_the_prompt_unless_told_otherwise(route, server, save_decode_cache, stored):
    kv, tokens = route.kv(), tokens_of(0, 800)
    with route.client(server, kv, save_decode_cache=save_decode_cache) as client:
        assert client.store(tokens, range(50), prompt_len=511).result(WAIT_S) == stored
        assert client.lookup(tokens) == stored


def test_bad_block_ids_are_named_and_change_nothing(route, server):
    kv, tokens = route.kv(), tokens_of(0, 256)
    with route.client(server, kv) as client:
        for operation in (client.store, client.retrieve):
            for bad in (96, -1):
                with pytest.raises(kvshm.Error, match=f"block id {bad} is out of range.*0 to 95"):
                    operation(tokens, [*range(15), bad])
            with pytest.raises(kvshm.Error, match="need 16 block ids, but 15"):
                operation(tokens, range(15))
        assert client.stats()["used_bytes"] == 0
        assert client.store(tokens, [*range(16), 10**6]).result(WAIT_S) == 256  # surplus


def test_a_burst_of_three_pools_keeps_the_newest_and_reports_each_write(route, start_server):
    server = start_server(size_gb=1 / 32)
    kv = route.kv(layers=4, width=1024, blocks=32)  # 4 MiB a chunk, so 4 prompts fill the pool
    prompts = [tokens_of(seed, 512) for seed in range(12)]
    with route.client(server, kv) as client:
        futures = [client.store(prompt, range(32)) for prompt in prompts]
        assert [future.result(WAIT_S) for future in futures] == [512] * 12
        assert [client.lookup(prompt) for prompt in prompts] == [0] * 8 + [512] * 4
        status = client.stats()
        assert status["used_bytes"] == status["capacity_bytes"]
        assert (status["evicted_chunks_total"], status["leased_chunks"]) == (16, 0)


def test_a_store_larger_than_the_pool_keeps_its_head_and_says_so(route, start_server, caplog):
    server = start_server(size_gb=1 / 32)
    kv, tokens = route.kv(layers=4, width=1024, blocks=160), tokens_of(0, 2560)
    with route.client(server, kv) as client:
        assert client.store(tokens, range(160)).result(WAIT_S) == 2048
        assert client.lookup(tokens) == 2048
        assert client.stats()["refused_chunks_total"] == 2
    assert "2 chunks did not fit" in caplog.text


def test_threads_share_a_client_while_the_cache_is_cleared(route, server):
    kv = route.kv(blocks=128)
    contents = kv.contents(range(64))

    def work(thread):
        sources = range(16 * thread, 16 * thread + 16)
        targets = [64 + block for block in sources]
        hits = 0
        for round_ in range(30):
            tokens = tokens_of(1000 * thread + round_, 256)
            client.store(tokens, sources).result(WAIT_S)
            if thread == 0 and round_ % 3 == 0:
                server.clear()
            if client.retrieve(tokens, targets).result(WAIT_S):
                hits += 1
                assert np.array_equal(kv.contents(targets), contents[sources])
        return hits

    with route.client(server, kv) as client, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
        server.clear()
        assert (client.stats()["leased_chunks"], client.stats()["used_bytes"]) == (0, 0)


def test_closing_finishes_the_queue_and_leaves_nothing_behind(route, server):
    kv, names = route.kv(), server.shm_names()
    with route.client(server, kv) as client:
        assert server.shm_names() == names
        assert [row["route"] for row in server.status()["client_details"]] == [route.transport]
        futures = [client.store(tokens_of(seed, 256), range(16)) for seed in range(20)]
    assert [future.result(0) for future in futures] == [256] * 20
    assert (server.status()["clients"], server.status()["chunks"]) == (0, 20)
