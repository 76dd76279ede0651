"""What a router believes, by the events that vLLM's scheduler publishes."""

import random
from types import SimpleNamespace

import pytest

from tests.support import caches

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import msgspec
from vllm.config import KVEventsConfig
from vllm.lora.request import LoRARequest

from kvshm.connector.vllm.optional import kv_events
from kvshm.server.optional import removals
from tests.simulation.check_lazy import LAZY, since_0_30, start_with_room
from tests.simulation.configs import Layer
from tests.simulation.serving import CHUNK, FULL, PROMPT, names, run, serve, several_groups, start
from tests.support.router import Router, blocks_of

BLOCKS = blocks_of(PROMPT, 32, 4)


def watch(host, *arguments, starter=start, **options):
    sections = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}
    engine, router = starter(host, *arguments, sections=sections, **options), Router()

    def publish(batch):
        for event in msgspec.msgpack.decode(msgspec.msgpack.encode(batch.events)):
            router.apply(event)

    engine.scheduler.kv_event_publisher = SimpleNamespace(publish=publish)
    return engine, router


def step_once(engine):
    """With a prompt that is too short to store."""
    engine.add(next(names), [7])
    engine.step()


def held_by_server(engine, prompts):
    held = {key[-16:] for key, e in engine.host.cache.index.entries.items() if not e.missing_shards}
    found = set()
    for prompt in prompts:
        hashes = configs.make_request(engine.scheduler, "probe", prompt).block_hashes
        chunks = sum(each[:16] in held for each in hashes[1::2])
        found |= blocks_of(prompt, chunks * CHUNK, 4)
    return found


def test_an_engine_announces_what_it_stores_and_another_what_it_finds(host):
    for options in {}, {"role": "kv_consumer"}:
        engine, router = watch(host, **options)
        serve(engine)
        assert router.blocks() == BLOCKS


@pytest.mark.parametrize("kind", ["plain", "salt", "adapter", "drafter"])
def test_a_block_is_described_as_vllm_describes_its_own(host, kind, tmp_path):
    if kind == "drafter" and configs.RELEASE < 34:
        pytest.skip("it runs uncached")
    (tmp_path / "adapter_model.safetensors").touch()
    fields = {
        "salt": {"cache_salt": "a"},
        "adapter": {"lora_request": LoRARequest("name", 1, str(tmp_path))},
    }
    engine, router = watch(host, prefix_caching=True, draft="eagle" if kind == "drafter" else None)
    for prompt in PROMPT, PROMPT[:29] + [99] * 6:  # the second parts within a chunk
        serve(engine, prompt, **fields.get(kind, {}))
    described = {"GPU": {}, "CPU": {}}
    for event in router.events:
        size, parents = event["block_size"], [event["parent_block_hash"], *event["block_hashes"]]
        for number, each in enumerate(event["block_hashes"]):
            own = {"token_ids": event["token_ids"][number * size :][:size]}
            own |= {
                name: value[number] for name, value in event.items() if type(value) is list
            } | own
            own |= {"parent_block_hash": parents[number], "medium": None, "session_id": None}
            described[event["medium"]][each] = event | own
    assert len(described["CPU"]) == 9
    assert described["CPU"] == {each: described["GPU"][each] for each in described["CPU"]}


@pytest.mark.parametrize("loss", ["clear", "gap", "exit", "restart", "reset"])
def test_what_is_lost_is_withdrawn_in_the_next_step(host, loss, monkeypatch):
    monkeypatch.setattr(removals, "MAX_REMOVALS", 2 if loss == "gap" else 100)
    host.start()
    engine, router = watch(host)
    serve(engine)
    assert router.blocks() == BLOCKS
    {
        "exit": host.kill,
        "restart": host.start,
        "reset": lambda: engine.scheduler.reset_connector_cache(),
    }.get(loss, lambda: caches.clear(host.cache))()
    for _ in range(10):
        host.pass_time(0.1)
    step_once(engine)
    assert not router.blocks()
    run(engine)
    assert not router.blocks()


@pytest.mark.parametrize("factor", [1, 2])
def test_a_kept_pools_chunks_stay_announced_only_while_the_chunk_size_stays(host, factor):
    engine, router = watch(host)
    serve(engine)
    kept = host.cache.index.entries
    host.chunk_tokens *= factor
    host.start()
    host.cache.index.entries = kept  # all that the feed reads of an adopted pool
    for _ in range(40):
        host.pass_time(0.1)
    step_once(engine)
    run(engine)
    assert router.blocks() == (BLOCKS if factor == 1 else set())


@pytest.mark.parametrize("doubt", ["gap", "vllm's own reset"])
def test_what_is_still_there_after_a_doubt_is_announced_again(host, doubt, monkeypatch):
    monkeypatch.setattr(removals, "MAX_REMOVALS", 2)
    monkeypatch.setattr(kv_events, "_STEP_CHUNKS", 3)
    host.start()
    engine, router = watch(host, prefix_caching=True)
    serve(engine)
    if doubt == "gap":
        serve(engine, [9] * 33)
        host.cache.index.drop(next(it for it in host.cache.index.policy.order if not it.leases))
        *_, head = host.cache.index.policy.order
        host.cache.index.drop(head)
    else:
        assert engine.core.reset_prefix_cache()
    serve(engine, [7])
    assert router.blocks() == held_by_server(engine, [PROMPT]) != set()
    assert any(event["type"] == "BlockRemoved" for event in router.events)


@pytest.mark.parametrize("hiccup", ["stall", "late answer"])
def test_a_hiccup_of_the_server_withdraws_nothing_and_misses_no_removal(host, hiccup):
    engine, router = watch(host)
    serve(engine)
    serve(engine, other := [9] * 33)
    if hiccup == "stall":
        host.stall()
    host.lookup_delays_s = [0.0 if hiccup == "stall" else 0.5]
    for _ in range(10):
        host.pass_time(0.1)
        step_once(engine)
    assert not any(event["type"] == "BlockRemoved" for event in router.events)
    host.resume()
    host.lookup_delays_s = [0.0]
    host.pass_time(0.6)
    host.cache.index.drop(next(it for it in host.cache.index.entries.values() if not it.parent))
    for _ in range(2):
        serve(engine, [7])
    assert router.blocks() == held_by_server(engine, [PROMPT, other])
    assert len(router.blocks()) == len(BLOCKS)


@pytest.mark.parametrize("loss", ["clear", "exit", "vllm's own reset"])
def test_a_step_publishes_only_so_many_events(host, loss, monkeypatch):
    monkeypatch.setattr(kv_events, "_STEP_CHUNKS", 3)
    engine, router = watch(host)
    prompts = [[number] * 33 for number in range(1, 6)]
    for prompt in prompts:
        serve(engine, prompt)
    {"exit": host.kill, "clear": lambda: caches.clear(host.cache)}.get(
        loss, engine.core.reset_prefix_cache
    )()
    for _ in range(30):
        host.pass_time(0.1)
        before = len(router.events)
        step_once(engine)
        assert len(router.events) - before <= 3 + (loss == "vllm's own reset")
    assert router.blocks() == (held_by_server(engine, prompts) if host.cache else set())
    assert sum(event["type"] == "BlockRemoved" for event in router.events) == 20


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_two_engines_that_crowd_a_pool_keep_their_routers_exact(host, async_scheduling):
    host.l1_bytes, rng = 4096, random.Random(0)
    host.start()
    options = {"tensor_ranks": 2, "async_scheduling": async_scheduling, "step_tokens": 20}
    watched, prompts = [watch(host, **options) for _ in "ab"], [PROMPT]
    announced, met = [set(), set()], [[], []]
    for turn in range(60):
        engine, router = watched[number := rng.randrange(2)]
        prompts.append(rng.choice(prompts)[: rng.randrange(40)] + [100 + turn] * rng.randint(1, 30))
        before = router.blocks()
        serve(engine, prompts[-1])
        held = held_by_server(engine, prompts)
        met[number].append(prompts[-1])
        assert (
            held_by_server(engine, prompts[-1:])
            <= router.blocks()
            <= held_by_server(engine, met[number])
        )
        assert {it for it in before & held if not len(it) % CHUNK} <= router.blocks()
        announced[number] |= router.blocks()
    assert all(ever > router.blocks() for ever, (_, router) in zip(announced, watched, strict=True))


def test_a_store_that_fails_is_not_announced(host):
    engine, router = watch(host)
    host.copy_failure_rate = 1.0
    serve(engine)
    assert {event["medium"] for event in router.events} == {"GPU"}


@since_0_30
def test_a_lazy_store_is_announced_when_it_happens(host):
    engine, router = watch(host, 16, starter=start_with_room, **LAZY)
    prompts = [[number] * 33 for number in range(1, 18)]
    for prompt in prompts:
        serve(engine, prompt)
    assert router.blocks() == held_by_server(engine, prompts) != set()


@several_groups
def test_a_model_with_a_window_announces_its_full_attention(host):
    engine, router = watch(host, [Layer("sliding", window=9), FULL], prefix_caching=False)
    serve(engine)
    assert router.blocks() == BLOCKS
    assert {event["kv_cache_spec_kind"] for event in router.events} == {"full_attention"}


def test_an_engine_keeps_only_so_many_tokens(host, lines, monkeypatch):
    monkeypatch.setattr(kv_events, "MAX_TOKENS", 2 * CHUNK)
    engine, router = watch(host)
    serve(engine)
    assert (router.blocks(), len(lines())) == (blocks_of(PROMPT, 2 * CHUNK, 4), 1)
