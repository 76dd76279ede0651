"""The Python API."""

import resource

import numpy as np
import pytest
import torch

import kvshm
from kvshm.connector import attach
from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import free_port, wait_until

MAPPED = Route("mapped")


def test_the_whole_api_in_one_example():
    kv = {f"layer{n}": torch.randn(128, 2, 16, 8) for n in range(2)}
    tokens, block_ids, other_block_ids = list(range(1024)), list(range(64)), list(range(64, 128))
    with (
        kvshm.serve(l1_size_gb=1, chunk_size=256) as server,
        kvshm.connect(server.url, namespace="llama-8b", transport="auto") as client,
    ):
        client.register(kv, block_size=16)
        assert client.store(tokens, block_ids, prompt_len=900).result(30) == 768
        assert client.lookup(tokens) == 768
        assert client.retrieve(tokens, other_block_ids).result(30) == 768
        assert all(torch.equal(layer[64:112], layer[:48]) for layer in kv.values())
        with client.view(tokens) as chunks:
            assert client.stats()["leased_chunks"] == len(chunks) == 3
            viewed = torch.cat([extent for chunk in chunks for extent in chunk])
        by_block = torch.stack([layer[:48] for layer in kv.values()], dim=1)
        assert torch.equal(viewed, by_block.flatten().view(torch.uint8))
        stats = client.stats()
    assert (stats["chunks"], stats["leased_chunks"], stats["clients"]) == (3, 0, 1)
    assert (stats["used_bytes"], stats["capacity_bytes"]) == (viewed.numel(), 1 << 30)


def test_tokens_may_be_a_list_an_array_or_a_tensor(server):
    tokens = tokens_of(0, 256)
    with MAPPED.client(server, PagedKV()) as client:
        client.store(tokens, torch.arange(16, dtype=torch.int32)).result(20)
        forms = [tuple(tokens), np.array(tokens, np.uint16), torch.tensor(tokens)]
        forms.append(torch.tensor(tokens).repeat_interleave(2)[::2])
        assert [client.lookup(form) for form in forms] == [256] * 4
        for bad in ("text", [0.5] * 256, [tokens], None, [2**70]):
            with pytest.raises(kvshm.Error, match="tokens must be a flat list"):
                client.lookup(bad)


def test_whatever_changes_the_bytes_meaning_changes_the_namespace(server):
    first, second = torch.zeros(32, 4, 4), torch.zeros(32, 4, 4)
    tokens = tokens_of(0, 256)

    def hit(kv, block_size=16, namespace="model"):
        with kvshm.connect(server.url, namespace) as client:
            client.register(kv, block_size)
            found = client.lookup(tokens)
            client.store(tokens, range(32)).result(20)
            return found

    assert hit([first, second]) == 0
    assert hit([first, second], namespace="other") == 0
    assert hit([first, second], block_size=8) == 0
    assert hit([first, second.view(torch.int32)]) == 0
    assert hit([first.view(torch.int32), second]) == 0  # the same tensors in another order
    assert hit([first, second.view(32, 2, 8)]) == 0
    assert hit([first, second.transpose(1, 2)]) == 0
    assert hit([first, first]) == 0
    assert hit({"k": first, "v": second}) == 0
    assert hit({"v": second, "k": first}) == 0
    assert hit({"k": torch.ones(40, 4, 4), "v": torch.ones(40, 4, 4)}) == 256
    assert hit([torch.ones(40, 4, 4), torch.ones(40, 4, 4)]) == 256


def test_a_view_spans_extents_and_keeps_its_chunks_through_eviction_and_clear(start_server):
    server = start_server(size_gb=1 / 32)
    small, large = PagedKV(layers=1, width=1024), PagedKV(layers=3, width=1024, seed=1)
    with MAPPED.client(server, small) as filler, MAPPED.client(server, large) as client:
        for seed in range(32):
            filler.store(tokens_of(seed, 256), range(16)).result(20)
        for seed in range(0, 32, 2):  # leaves every other MiB to be evicted
            filler.lookup(tokens_of(seed, 256))
        client.store(tokens_of(0, 256), range(16)).result(20)
        with client.view(tokens_of(0, 256)) as (extents,):
            assert len(extents) == 3
            for seed in range(100, 170):
                assert filler.store(tokens_of(seed, 256), range(16)).result(20) == 256
                if seed == 135:
                    assert client.lookup(tokens_of(0, 256)) == 256
                    server.clear()
            assert torch.cat(extents).numpy().tobytes() == large.contents(range(16)).tobytes()
        with client.view(tokens_of(0, 256)) as chunks:
            assert chunks == []


def test_a_ring_client_cannot_view(server):
    with Route("ring").client(server, PagedKV()) as client:
        refusal = pytest.raises(kvshm.Error, match="use retrieve")
        with refusal, client.view(tokens_of(0, 256)):
            pass


@pytest.mark.parametrize(
    ("kv", "block_size", "pattern"),
    [
        ([torch.zeros(4, 8)], 48, "48 does not divide.*256.*--chunk-size 288"),
        ([torch.zeros(4, 8)], 0, "block_size is 0"),
        ([], 16, "list or dict of torch tensors"),
        ([np.zeros((4, 8))], 16, "list or dict of torch tensors"),
        ([torch.zeros(4, 8), torch.zeros(5, 8)], 16, "dimension 0 must be the block"),
        ([torch.zeros(1, 8).expand(4, 8)], 16, "overlaps itself"),
        ([torch.zeros(4, 0)], 16, "does not hold"),
        ([torch.zeros(4, 8, device="meta")], 16, "all on the CPU"),
    ],
)
def test_a_refused_registration_names_its_fault_and_keeps_the_old_one(
    shared, kv, block_size, pattern
):
    with MAPPED.client(shared, PagedKV(), namespace=pattern) as client:
        client.store(tokens_of(0, 256), range(16)).result(20)
        with pytest.raises(kvshm.Error, match=pattern):
            client.register(kv, block_size)
        assert (client.lookup(tokens_of(0, 256)), client.stats()["clients"]) == (256, 1)


@pytest.fixture(scope="module")
def shared():
    with kvshm.serve(1 / 32) as server:
        yield server


def test_misuse_is_named(shared):
    port = free_port()
    with pytest.raises(kvshm.Error, match=f"no server at.*kvshm server --port {port}"):
        kvshm.connect(f"localhost:{port}")
    with pytest.raises(kvshm.Error, match="choose one of auto, cuda_ipc, mapped, ring"):
        kvshm.connect(shared.url, transport="tcp")
    with kvshm.connect(shared.url, transport="cuda_ipc") as client:
        with pytest.raises(kvshm.Error, match="call register"):
            client.lookup([1])
        with pytest.raises(kvshm.Error, match="cuda_ipc transport cannot reach tensors on cpu"):
            client.register([torch.zeros(4, 8)])
    with pytest.raises(kvshm.Error, match="closed"):
        client.stats()


@pytest.mark.parametrize("save_decode_cache", [False, True])
def test_a_replay_writes_nothing_unless_decode_chunks_are_saved(start_server, save_decode_cache):
    prompts, prompt_len, output_len = 50, 8226, 250
    kv = PagedKV(layers=1, heads=1, width=64, blocks=540)  # 32 KiB a chunk, 50 MiB in all
    server = start_server(size_gb=prompts * 32 * 16 * kv.block_bytes / (1 << 30))
    hits, totals = [], []
    with MAPPED.client(server, kv, save_decode_cache=save_decode_cache) as client:
        for replay in range(4):
            hits.append(0)
            for number in range(prompts):
                prompt = tokens_of(number, prompt_len)
                hits[-1] += client.lookup(prompt)
                sampled = tokens_of((replay + 1) * 1000 + number, output_len)
                client.store(prompt + sampled, range(540), prompt_len).result(20)
            totals.append(client.stats())
    written = np.diff([0] + [stats["stored_chunks_total"] for stats in totals]).tolist()
    if save_decode_cache:
        assert min(written) >= prompts and totals[-1]["evicted_chunks_total"] > 0
    else:
        assert written == [prompts * 32, 0, 0, 0]
        assert hits == [0, *[prompts * 8192] * 3]
        assert totals[-1]["evicted_chunks_total"] == 0
        assert totals[-1]["used_bytes"] == totals[-1]["capacity_bytes"]


def test_two_chunk_sizes_churning_one_pool_keep_it_full_of_live_chunks(start_server):
    server = start_server(size_gb=1 / 32)
    kvs = PagedKV(layers=1, heads=1, width=32), PagedKV(layers=3, width=301)  # 16 and 903 KiB
    random, stored = np.random.default_rng(0), []
    with MAPPED.client(server, kvs[0]) as small, MAPPED.client(server, kvs[1]) as large:
        for seed in range(400):
            which = int(random.random() < 0.3)
            stored.append(
                ((small, large)[which], kvs[which], tokens_of(seed, random.integers(256, 1537)))
            )
            client, _, tokens = stored[-1]
            client.store(tokens, range(96)).result(20)
            client, _, tokens = stored[random.integers(len(stored))]
            client.lookup(tokens)
            if seed >= 100:
                status = small.stats()
                assert status["used_bytes"] >= 0.95 * status["capacity_bytes"]
        reachable = sum(client.lookup(t) // 16 * kv.block_bytes for client, kv, t in stored)
    assert reachable == status["used_bytes"]
    assert status["evicted_chunks_total"] > 500


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda t: t.resize_(4096, 16, 8)])
def test_a_tensor_that_has_moved_is_refused_until_it_is_registered_again(server, move):
    kv, tokens = [torch.ones(32, 16, 8), torch.ones(32, 16, 8)], list(range(256))
    with kvshm.connect(server.url) as client:
        client.register(kv)
        move(kv[1])
        for call in client.store, client.retrieve:
            with pytest.raises(kvshm.Error, match="call register again"):
                call(tokens, range(16))
        client.register([layer[:32] for layer in kv])
        assert client.store(tokens, range(16)).result(20) == 256


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
def test_a_tensor_without_strides_is_refused(server):
    dense = torch.ones(32, 16)
    odd = dense.to_sparse(), dense.to_sparse_csr(), torch.nested.nested_tensor([dense, dense[1:]])
    with kvshm.connect(server.url) as client:
        for tensor in odd:
            with pytest.raises(kvshm.Error, match="each dense"):
                client.register([tensor])


def test_closing_during_a_registration_leaves_no_session(server, monkeypatch):
    client, check = kvshm.connect(server.url), attach.check_chunk_size
    monkeypatch.setattr(attach, "check_chunk_size", lambda *a: (client.close(), check(*a)))
    with pytest.raises(kvshm.Error, match="closed"):
        client.register([torch.ones(32, 16)])
    wait_until(lambda: not server.status()["clients"])


def test_a_client_without_descriptors_is_not_told_to_start_a_server(server):
    kvshm.connect(server.url).close()  # so that its imports are done
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(kvshm.Error, match="raise ulimit -n"):
            kvshm.connect(f"tcp://127.0.0.1:{server.port}")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("policy", ["LRU", "adaptive"])
@pytest.mark.parametrize(("retain_s", "hit"), [(None, 0), (600, 256)])
def test_a_retained_prompt_outlasts_a_flood_and_fails_no_store(start_server, policy, retain_s, hit):
    server = start_server("--eviction-policy", policy, size_gb=1 / 32)
    with kvshm.connect(server.url) as client:
        client.register([torch.zeros(1, 4 << 20, dtype=torch.uint8)], block_size=256)
        assert client.store([0] * 256, [0], retain_s=retain_s).result(30) == 256
        for number in range(1, 40):
            assert client.store([number] * 256, [0]).result(30) == 256
        assert client.lookup([0] * 256) >= hit
        assert policy == "adaptive" or client.lookup([0] * 256) == hit
        for number in range(40, 60):  # more than the pool holds
            assert client.store([number] * 256, [0], retain_s=600).result(30) == 256
        for bad in -1, "long", 3601, float("nan"):
            with pytest.raises(kvshm.Error, match=r"retain_s is .*at most 3600"):
                client.store([0] * 256, [0], retain_s=bad)
