"""The steps of docs/upgrading.md, under real vLLM."""

import signal

import pytest

from tests.engine import outages
from tests.engine.harness import connector, same_output
from tests.support.kept import own_name
from tests.support.servers import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]
HIT_TOKENS = 768


@pytest.fixture
def server(start_server):
    with own_name() as name:
        yield start_server("--keep-l1", name)


@pytest.mark.parametrize(
    ("transport", "ranks"),
    [
        pytest.param("mapped", 1, id="mapped"),
        pytest.param("ring", 1, id="ring", marks=pytest.mark.full),
        pytest.param("mapped", 2, id="two_ranks", marks=pytest.mark.full),
    ],
)
def test_the_next_server_gives_the_same_hits_under_steady_requests(
    host, other_host, llama, uncached, server, transport, ranks
):
    """A consumer stores nothing, so every hit is of what the first server had."""
    expected = uncached.ask_all(outages.PROMPTS)
    options = {"tensor_parallel_size": ranks}
    with host.start(llama, server.url, **options) as producer:
        producer.ask_all(outages.PROMPTS)
    transfer = connector(server.url, "kv_consumer", transport=transport)
    with (
        host.start(llama, kv_transfer_config=transfer, **outages.UNDER_TRAFFIC | options) as engine,
        outages.Traffic(engine) as traffic,
    ):
        hits = [next_hits(traffic)]
        for number in signal.SIGKILL, signal.SIGTERM:
            server.stop(number)
            server.start()
            hits.append(next_hits(traffic))
            assert server.status()["stored_chunks_total"] == 0
    assert hits[0] == hits[1] == hits[2]
    assert {cached_tokens for cached_tokens, _ in hits[0].values()} == {HIT_TOKENS}
    assert all(same_output(served.reply, expected[served.number]) for served in traffic.served)
    with other_host.start(llama, server.url, **options) as restarted:
        reply = restarted.ask(outages.PROMPTS[0])
    assert reply.cached_tokens == HIT_TOKENS and same_output(reply, expected[0])


def next_hits(traffic):
    hits = {}

    def has_hit_each():
        served = traffic.next_request(hit=True)
        hits[served.number] = served.reply.cached_tokens, served.reply.logprobs
        return len(hits) == len(outages.PROMPTS)

    wait_until(has_hit_each, 120)
    return hits
