"""Real engines, as an operator and a router see them."""

import contextlib

import msgspec
import pytest
import zmq

from tests.engine.harness import connector, prompt
from tests.engine.models import LLAMA_TOKEN_BYTES
from tests.support.kept import own_name
from tests.support.router import Router, blocks_of
from tests.support.servers import run_kvshm, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.full, pytest.mark.timeout(600)]

BLOCK_TOKENS = 128


def metrics():
    """In the engine's process: what its /metrics would show, by name and the last label."""
    from prometheus_client import REGISTRY

    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return {(each.name, each.labels.get("state")): each.value for each in samples}


def test_in_an_agent_loop_all_three_counts_of_loaded_tokens_agree(host, llama, server):
    options = {
        "block_size": BLOCK_TOKENS,
        "kv_cache_memory_bytes": 3072 * LLAMA_TOKEN_BYTES,  # for under half of the conversations
        "disable_log_stats": False,
    }
    conversations = [prompt(0, 400) for _ in range(6)]  # a system prompt, which vLLM itself hits
    with host.start(llama, server.url, **options) as engine:
        for turn in range(5):
            for number, tokens in enumerate(conversations):
                tokens += prompt(100 + 10 * turn + number, 230)
                tokens += engine.ask(tokens).tokens
        engine.ask([3])  # vLLM records a step's figures with the next output
        found, status = engine.call(metrics), server.status()
    loaded = status["loaded_tokens_total"]
    assert found["vllm:prefix_cache_hits_total", None] > 0
    assert 0 < loaded < status["hit_tokens_total"]
    assert loaded == found["vllm:kvshm_load_tokens_total", None]
    assert loaded == found["vllm:external_prefix_cache_hits_total", None]
    missed = status["lookup_tokens_total"] - status["hit_tokens_total"]
    assert sum(status["missed_tokens"].values()) == missed
    assert found["vllm:kvshm_state", "caching"] == 1


def test_the_status_names_an_uncached_engine_and_the_setting_that_parts_two_others(
    host, llama, server
):
    unfit = {"attention_config": {"use_non_causal": True}, "disable_log_stats": False}
    with (
        host.start(llama, server.url),
        host.start(llama, server.url, max_model_len=1024),
        host.start(llama, server.url, **unfit) as uncached,
    ):
        wait_until(lambda: len(server.status()["engines"]) == 3)  # none has had a request
        rows = server.status()["engines"]
        table = run_kvshm("status", "--url", server.url).stdout
        server.pause()
        assert uncached.ask(prompt(0)).tokens
        assert uncached.call(metrics)["vllm:kvshm_state", "uncached"] == 1
        server.resume()
    assert [row["state"] for row in rows] == ["caching", "caching", "uncached"]
    assert "no causal KV" in table
    assert "by max_model_len (1024 here, 2048 there)\n" in table


class Subscriber(Router):
    def __init__(self, endpoint):
        super().__init__()
        self._socket, self._next = zmq.Context.instance().socket(zmq.SUB), None
        self._socket.subscribe("")
        self._socket.connect(endpoint)

    def catch_up(self):
        while self._socket.poll(500):
            _, number, payload = self._socket.recv_multipart()
            assert self._next in (None, int.from_bytes(number)), "a batch was lost"
            self._next = int.from_bytes(number) + 1
            for event in msgspec.msgpack.decode(payload)[1]:
                self.apply(event)
        return self.blocks()

    def close(self):
        self._socket.close(0)


@pytest.fixture
def name():
    with own_name() as own:
        yield own


@pytest.mark.parametrize("kept", [False, True])
def test_a_subscriber_holds_what_is_still_there(name, host, llama, start_server, tmp_path, kept):
    share = 8 * 256 * LLAMA_TOKEN_BYTES / (64 << 20)
    server = start_server("--eviction-trigger-watermark", share, *["--keep-l1", name] * kept)
    endpoint = f"ipc://{tmp_path}/events"
    options = {
        "kv_transfer_config": connector(server.url),
        "kv_events_config": {"enable_kv_cache_events": True, "endpoint": endpoint},
        "block_size": BLOCK_TOKENS,
    }

    def first(**tokens):
        prefixes = ((prompt(ord(letter)), count) for letter, count in tokens.items())
        return set().union(*(blocks_of(*prefix, BLOCK_TOKENS) for prefix in prefixes))

    def after_a_step():
        engine.ask([3], max_tokens=1)
        return router.catch_up()

    with host.start(llama, **options) as engine, contextlib.closing(Subscriber(endpoint)) as router:
        assert not after_a_step()
        for letter in "ab":
            engine.ask(prompt(ord(letter)))
        assert router.catch_up() == first(a=768, b=768)
        engine.ask(prompt(ord("c")))
        assert router.catch_up() == first(a=512, b=768, c=768)

        with host.start(llama, server.url, block_size=BLOCK_TOKENS) as other:
            other.ask(prompt(ord("d")))  # which evicts while the first engine is idle
        assert after_a_step() == first(b=512, c=768)
        engine.ask(prompt(ord("d")))
        assert router.catch_up() == first(b=512, c=768, d=768)

        for end in server.stop, server.kill:
            end()
            server.start()
            wait_until(lambda: [it["state"] for it in server.status()["engines"]] == ["caching"])
            assert after_a_step() == (first(b=512, c=768, d=768) if kept else set())
        engine.ask(prompt(ord("d")))
        assert router.catch_up() >= first(d=768)
        server.clear()
        assert not after_a_step()
        assert router.blocks("GPU") >= first(a=768, d=768)
