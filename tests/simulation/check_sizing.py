"""What the status makes of an engine's own hits, of prompts that it holds back, and of requests
that run uncached.
"""

import random

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from tests.simulation.configs import Layer
from tests.simulation.host import Host
from tests.simulation.serving import CHUNK, PROMPT, evict, serve, start

CHUNK_BYTES = 64
lazy = pytest.mark.skipif(configs.RELEASE < 30, reason="lazy_offload works from 0.30")


def status(host):
    host.run_copies()
    return host.server.service.status()


def missed(host):
    return {why: tokens for why, tokens in status(host)["missed_tokens"].items() if tokens}


def curve(found):
    return [row["loaded_tokens"] for row in found["hit_rate_by_size"]]


def replay(pool_chunks, prompts):
    with Host(random.Random(0), CHUNK, pool_chunks * CHUNK_BYTES).installed() as host:
        engine = start(host, spare_blocks=8, prefix_caching=True)
        for prompt in prompts:
            serve(engine, prompt, 1)
        return status(host)


def test_the_curve_says_what_other_pools_really_load():
    chance = random.Random(0)
    prompts = [[1 + min(chance.choices(range(16), k=2))] * (4 * CHUNK + 1) for _ in range(60)]
    half, found, twice = (replay(chunks, prompts) for chunks in (16, 32, 64))
    loaded = [each["loaded_tokens_total"] for each in (half, found, twice)]
    assert curve(found)[:3] == loaded and loaded[0] < loaded[1] < loaded[2]
    assert loaded[2] < found["hit_rate_by_size"][2]["hit_tokens"]
    not_found = half["lookup_tokens_total"] - half["hit_tokens_total"]
    assert sum(half["missed_tokens"].values()) == not_found


def test_a_token_that_vllm_serves_is_missed_for_no_fault_of_the_pools(host):
    engine = start(host, prefix_caching=True)
    serve(engine)
    for entry in list(host.cache.index.entries.values()):
        host.cache.index.drop(entry)
    serve(engine, PROMPT, params={"kvshm.skip_save": True})
    assert (missed(host), curve(status(host))) == ({"own": 32, "new": 32}, [0] * 5)
    evict(engine)
    serve(engine)
    assert missed(host) == {"own": 32, "evicted": 32, "new": 32}


@lazy
def test_a_prompt_that_a_lazy_engine_holds_back_is_not_new(host):
    holder = start(host, prefix_caching=True, settings={"kvshm.lazy_offload": True})
    serve(holder)
    serve(holder)
    assert missed(host) == {"own": 32, "new": 32}
    serve(start(host, prefix_caching=True))
    assert missed(host) == {"own": 32, "held": 32, "new": 32}


def test_a_request_that_is_aborted_while_it_waits_is_counted(host):
    engine = start(host)
    serve(engine, [9] * 3)
    request = engine.add("gone", PROMPT)
    engine.scheduler.finish_requests("gone", type(request.status).FINISHED_ABORTED)
    serve(engine, [9] * 3)
    assert missed(host) == {"new": 32}


def test_requests_that_ran_uncached_are_counted_by_reason(host):
    engine = start(host)
    host.kill()
    host.pass_time(0.2)
    serve(engine)
    host.start()
    for _ in range(40):
        host.pass_time(0.1)
    for _ in range(2):
        serve(engine, PROMPT, params={"kvshm.retain_s": "soon"})
    serve(engine)
    unfit = start(host, [Layer("chunked", window=16)], prefix_caching=False)
    host.pass_time(0.1)
    serve(unfit)
    assert status(host)["uncached_requests"] == {"no_server": 1, "bad_option": 2, "engine": 1}
