"""KV that vLLM's own cache hands to the wrong request never spreads to another engine."""

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from vllm.lora.request import LoRARequest

from kvshm.connector.vllm.scheduler.stamps import BlockStamps
from tests.simulation.check_lazy import LAZY, since_0_30, start_with_room
from tests.simulation.serving import PROMPT, cached_tokens, serve, start

LONGER = [*PROMPT, *range(50, 70)]


@pytest.fixture
def adapters(tmp_path):
    """Two that vLLM's hashes cannot tell apart, though their weights differ."""
    found = []
    for number in 1, 2:
        (folder := tmp_path / str(number)).mkdir()
        (folder / "adapter_model.safetensors").write_bytes(bytes([number]))
        found.append({"lora_request": LoRARequest("tuned", number, str(folder))})
    with pytest.MonkeyPatch.context() as patch:
        utils = configs.kv_cache_utils
        if configs.RELEASE >= 31:  # before, it hashes only the name anyway
            patch.setattr(utils, "_gen_lora_extra_hash_keys", lambda request: [])
        yield found


def serve_wrongly(engine, *arguments, **options):
    """vLLM's own hit is wrong here, with or without kvshm."""
    engine.has_stale_cache = True
    serve(engine, *arguments, **options)


@pytest.mark.parametrize("first", [0, 1])
def test_an_adapter_under_an_earlier_ones_name_stores_neither_its_hit_nor_what_follows(
    host, adapters, first
):
    engine = start(host)
    serve(engine, **adapters[first])
    serve_wrongly(engine, LONGER, **adapters[1 - first])
    assert cached_tokens(host) == 32
    serve_wrongly(engine, LONGER, **adapters[first])  # it hits the tail that the other computed
    assert cached_tokens(host) == 32
    assert engine.core.reset_prefix_cache()
    serve(engine, LONGER, **adapters[1 - first])
    assert cached_tokens(host) == 32 + 48


def test_without_stamps_that_would_spread(host, adapters, monkeypatch):
    monkeypatch.setattr(BlockStamps, "all_match", lambda *_, **__: True)
    engine = start(host)
    serve(engine, **adapters[0])
    serve_wrongly(engine, LONGER, **adapters[1])
    assert cached_tokens(host) == 32 + 48


@since_0_30
def test_a_lazy_store_takes_no_twin_of_its_blocks(host, adapters):
    """Two requests of one step each compute a block under one hash, and vLLM finds the first."""
    engine = start_with_room(host, 16, **LAZY)
    engine.add("other", PROMPT[:33], logprobs=0, params={"kvshm.skip_save": 1}, **adapters[1])
    serve(engine, PROMPT[:33], logprobs=0, **adapters[0])
    for number in range(1, 18):
        serve(engine, [number] * 33)
    assert cached_tokens(host)
    assert serve(start_with_room(host, 16, **LAZY), PROMPT[:33], **adapters[0]) == 0


def test_a_hot_prefix_that_was_computed_while_the_server_was_away_is_stored(host):
    host.kill()
    engine = start(host)
    serve(engine)
    host.start()
    for _ in range(40):
        host.pass_time(0.1)
    serve(engine)
    assert serve(start(host)) == 32


@pytest.mark.parametrize(
    "options", [{"params": {"kvshm.skip_save": 1}}, {"params": {"kvshm.x": 1}}]
)
def test_so_is_one_that_a_request_computed_which_could_not_store(host, options):
    engine = start(host)
    serve(engine, **options)
    serve(engine)
    assert serve(start(host)) == 32
