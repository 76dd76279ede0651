import pytest

from tests.engine import outages
from tests.engine.harness import prompt, same_output
from tests.support.servers import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


@pytest.mark.parametrize("fault", outages.FAULTS)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="mapped"),
        pytest.param({"transport": "ring"}, id="ring", marks=pytest.mark.full),
        pytest.param({"tensor_parallel_size": 2}, id="two_ranks", marks=pytest.mark.full),
    ],
)
def test_steady_requests_outlive_a_fault_of_the_server_and_hit_again(
    host, llama, uncached, server, fault, options
):
    expected = uncached.ask_all(outages.PROMPTS)
    with outages.start_engine(fault, server, host, llama, **options) as engine:
        outage = outages.inflict(fault, server, engine)
        wait_until(lambda: server.status()["leased_chunks"] == 0)
        assert server.status()["clients"] == options.get("tensor_parallel_size", 1)
    assert all(same_output(served.reply, expected[served.number]) for served in outage.served)
    assert outage.first_hit.reply.cached_tokens == 768
    assert len(engine.warnings) == 2, engine.warnings
    assert "running uncached" in engine.warnings[0]
    assert "caching resumes" in engine.warnings[1]


def test_an_engine_without_a_server_says_so_before_any_request(host, llama, uncached, server):
    server.stop()
    with host.start(llama, server.url) as engine:
        (line,) = engine.warnings
        reply = engine.ask(prompt(0))
    assert server.url in line
    assert f"kvshm server --port {server.port}" in line
    assert same_output(reply, uncached.ask(prompt(0)))


def test_an_idle_engine_finds_a_restarted_server_unaided(host, llama, server):
    with host.start(llama, server.url) as engine:
        engine.ask(prompt(0))
        server.kill()
        server.start()
        wait_until(lambda: server.status()["clients"] == 1 and len(engine.warnings) == 2)
        assert [engine.ask_afresh(prompt(0)).cached_tokens for _ in range(2)] == [0, 768]


def test_a_chunk_size_that_blocks_do_not_divide_becomes_the_next_multiple(
    host, llama, uncached, start_server
):
    server = start_server(chunk_size=300)
    with host.start(llama, server.url) as engine:
        replies = [engine.ask_afresh(prompt(0, 1200)) for _ in range(2)]
    assert [reply.cached_tokens for reply in replies] == [0, 3 * 384]
    assert same_output(replies[1], uncached.ask(prompt(0, 1200)))
    assert not engine.warnings
