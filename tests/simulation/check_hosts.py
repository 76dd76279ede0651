"""Engines whose ranks are on several hosts, each with its own server."""

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from vllm.engine.arg_utils import EngineArgs

from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.worker import place
from kvshm.server.cache.keys import stored_key
from kvshm.shm_layout import arena
from tests.simulation.configs import Layer
from tests.simulation.engine import Engine
from tests.simulation.host import Host
from tests.simulation.nodes import spread
from tests.simulation.serving import CHUNK, FULL, PROMPT, STATE, serve, several_groups
from tests.support import caches

WHOLE = 4 * CHUNK  # a hit on all of the prompt that can be cached
URLS = {"kvshm.server_urls": ["first", "second"]}


@pytest.fixture
def other(host):
    return Host(host.rng, CHUNK, beside=host)


def start(host, nodes=(0, 1), layers_by_rank=None, **options):
    options = {"prefix_caching": False, "tensor_ranks": len(nodes)} | options
    config = spread(configs.make_config(**options), list(nodes))
    return Engine(host, config, layers_by_rank or [{"layers.0": FULL}] * len(nodes), nodes=nodes)


def reused(engine, prompt=PROMPT):
    """The tokens that a request did not compute, once its load has succeeded or failed."""
    before = engine.computed_tokens
    serve(engine, prompt)
    engine.pool.reset_prefix_cache()
    return len(prompt) - (engine.computed_tokens - before)


def idle(host):
    for _ in range(40):
        host.pass_time(0.1)
        host.run_copies()


def row(host):
    host.run_copies()
    (found,) = host.server.service.status()["engines"]
    return found["state"], found["reason"]


def test_each_server_holds_its_own_ranks_under_names_of_their_own(host, other, lines):
    engine = start(host, settings=URLS)
    assert [reused(engine), reused(engine)] == [0, WHOLE]
    ours, theirs = (set(map(stored_key, each.cache.index.entries)) for each in (host, other))
    assert len(ours) == len(theirs) == 4
    assert not ours & theirs  # so they may share an L2
    assert reused(start(host)) == WHOLE
    assert not lines()


def test_each_servers_status_shows_its_part_even_before_a_request(host, other):
    start(host, nodes=(0, 0, 1, 1))
    assert row(host) == ("caching", "this host has rank 0, 1 of its 4 ranks")
    assert row(other)[1].startswith("this host has rank 2, 3 of its 4 ranks; its scheduler's host")


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("how", ["clear", "restart"])
def test_after_a_host_loses_its_part_one_request_is_recomputed(host, other, lost, how):
    engine = start(host)
    serve(engine)
    caches.clear(host.hosts[lost].cache) if how == "clear" else host.hosts[lost].start()
    idle(host)
    assert [reused(engine), reused(engine)] == [0, WHOLE]


@pytest.mark.parametrize("fault", ["kill", "stall"])
def test_no_hit_is_offered_while_another_hosts_server_is_away(host, other, lines, fault):
    engine = start(host, settings=URLS)
    serve(engine)
    getattr(other, fault)()
    idle(host)
    assert reused(engine) == 0  # an idle engine has had no word from its ranks
    assert [serve(engine), serve(engine, [9] * 20)] == [0, 0]
    assert len(host.cache.index.entries) == 4
    (line,) = lines()
    assert "no server answers rank 1 at tcp://second:5555" in line and "`kvshm server`" in line
    assert row(host)[0] == "uncached" and "tcp://second:5555" in row(host)[1]

    other.resume() if fault == "stall" else other.start()
    idle(host)
    assert [reused(engine), reused(engine)] == [WHOLE * (fault == "stall"), WHOLE]
    assert row(host)[0] == "caching"
    assert "caching resumes" in lines()[1]
    assert ["a load failed" in line for line in lines()[2:]] == [True] * (fault == "kill")


def test_the_schedulers_own_server_away_is_one_line_too(host, other, lines):
    engine = start(host, settings=URLS)
    serve(engine)
    host.kill()
    idle(host)
    assert serve(engine) == 0
    assert len(lines()) == 1


def test_a_server_that_starts_after_the_engine_joins_it(host, other):
    other.kill()
    engine = start(host)
    assert [reused(engine), reused(engine)] == [0, 0]
    other.start()
    idle(host)
    assert [reused(engine), reused(engine)] == [0, WHOLE]


def test_a_scheduler_whose_server_no_rank_uses_says_so(host, other, lines):
    engine = start(host, nodes=(1, 1))
    assert [serve(engine), serve(engine)] == [0, 0]
    (line,) = lines()
    assert "none of its ranks uses the scheduler's server" in line


@pytest.mark.parametrize(
    ("nodes", "shards"),
    [((0, 0, 1, 1), [1, 1]), ((0, 1, 1, 1), [1, 3]), ((0, 1, 0, 1), [2, 2])],
)
def test_repeated_kv_is_stored_once_on_a_host_where_it_lies_in_equal_runs(
    host, other, nodes, shards
):
    engine = start(host, nodes)  # two KV heads, each on two ranks
    assert [reused(engine), reused(engine)] == [0, WHOLE]
    entries = [next(iter(each.cache.index.entries.values())) for each in (host, other)]
    assert [arena.total_bytes(entry.extents) // 64 for entry in entries] == shards


def test_nodes_that_reach_one_server_share_with_an_engine_on_one_node(host):
    serve(start(host, nodes=(0, 0)))
    config = configs.make_config(prefix_caching=False, tensor_ranks=2)
    config = configs.changed(config, parallel_config={"nnodes": 2})
    assert reused(Engine(host, config, [{"layers.0": FULL}] * 2)) == WHOLE


@several_groups
@pytest.mark.parametrize("kind", [Layer("sliding", window=9), STATE], ids=["window", "state"])
def test_a_stage_may_have_no_layer_of_a_group(host, other, kind):
    stages = [{"layers.0": kind}, {"layers.1": FULL}]
    options = {"tensor_ranks": 1, "pipeline_ranks": 2, "prefix_caching": True}
    engine = start(host, layers_by_rank=stages, **options)
    assert [reused(engine), reused(engine)] == [0, WHOLE]


def test_a_stage_does_not_pass_for_one_of_the_same_size_further_down(host, other):
    Host(host.rng, CHUNK, beside=host)

    def middle_keys(*cuts):
        layers = [(f"layers.{number}", FULL) for number in range(4)]
        stages = [dict(layers[a:b]) for a, b in zip((0, *cuts), (*cuts, 4), strict=True)]
        caches.clear(other.cache)
        serve(start(host, (0, 1, 2), stages, tensor_ranks=1, pipeline_ranks=3))
        return set(other.cache.index.entries)

    early, late = middle_keys(1, 2), middle_keys(2, 3)
    assert early and late and not early & late


@pytest.mark.parametrize("weights", ["other", "unknown"])
def test_weights_are_identified_on_every_host(host, other, monkeypatch, tmp_path, weights):
    serve(start(host))
    identify = place.identify

    def on_its_own_disk(config, setting):
        if config.parallel_config.rank:
            config = configs.changed(config, model_config={"model": str(tmp_path)})
            config.instance_id = str(1 << 62)  # started long after these files were written
        return identify(config, setting)

    if weights == "other":
        (tmp_path / "pytorch_model.bin").write_bytes(b"a later checkpoint")
    monkeypatch.setattr(place, "identify", on_its_own_disk)
    engine = start(host)
    assert [reused(engine), reused(engine)] == [0, WHOLE]
    assert reused(start(host)) == WHOLE * (weights == "other")
    state = host.server.service.status()["engines"][1]
    assert state["state"] == ("caching" if weights == "other" else "private")
    assert ("on the host of rank 1" in state["reason"]) == (weights == "unknown")


def test_the_schedulers_files_do_not_stand_for_those_that_changed_on_another_host(
    host, other, monkeypatch
):
    def on_its_own_disk(config, setting):
        return bool(config.parallel_config.rank)

    monkeypatch.setattr("kvshm.connector.vllm.worker.caching.is_known_by_content", on_its_own_disk)
    engine = start(host)
    assert [reused(engine), reused(engine), reused(start(host))] == [0, WHOLE, 0]


def test_engines_share_the_same_new_weights_however_they_knew_their_first(host, other):
    engines = [start(host, settings={"kvshm.weights": way}) for way in ("files", "content")]
    for engine in engines:
        serve(engine, [9])
        engine.core.reload_weights(1)
    assert [reused(engine) for engine in engines] == [0, WHOLE]


def test_a_data_parallel_engine_keeps_the_node_that_vllm_renumbers():
    config = configs.make_config()
    config = configs.changed(config, parallel_config={"nnodes": 2, "node_rank": 1})
    (mark_node,) = EngineArgs.create_engine_config.kvshm_wrappers
    assert mark_node(lambda: config) is config
    config = configs.changed(config, parallel_config={"nnodes": 1, "node_rank": 0})
    settings = Settings.parse(URLS)
    settings.check_nodes(config)
    assert settings.address_for(config).host == "second"
