"""Hits in vLLM's queue: who shares a load, who waits, and who goes first."""

import pytest

from tests.simulation.configs import RELEASE, Layer  # isort: skip (it sets vLLM's environment)

from vllm.v1.request import RequestStatus

from kvshm.shm_layout.errors import Error
from kvshm.transport.client.connection import STALL_S
from tests.simulation.serving import (
    FULL,
    PROMPT,
    STATE,
    loads,
    names,
    run,
    serve,
    serve_and_evict,
    several_groups,
    start,
)

DOCUMENT = PROMPT[:32]
EITHER_SCHEDULER = pytest.mark.parametrize("async_scheduling", [False, True])
WINDOW = Layer("sliding", window=9)
SPARSE = [
    pytest.param([WINDOW], id="window"),
    pytest.param([FULL, WINDOW], id="swa", marks=several_groups),
    pytest.param([STATE, FULL], id="ssm", marks=several_groups),
]
PRIORITY = {"scheduler_config": {"policy": "priority"}}


def start_warm(host, prompts, layers=(FULL,), **options):
    """An engine whose own cache is empty, beside a server that has these prompts."""
    earlier = start(host, layers, prefix_caching=options.get("prefix_caching", True))
    for prompt in prompts:
        serve(earlier, prompt)
    engine = start(host, layers, **options)
    serve(engine, [9])
    return engine


def loaded(engine):
    return [(job.request_id, job.tokens) for job in loads(engine)]


def stick(host, stuck=True):
    for lane in host.lanes:
        lane.stuck = stuck and lane.direction == "load"


def steps_to_first_token(engine, prompt):
    request, steps = engine.add(next(names), prompt), 0
    while not request.num_output_tokens:
        engine.step()
        steps += 1
        assert steps < 50
    return steps


# One load for all


@pytest.mark.parametrize("layers", [pytest.param([FULL], id="full"), *SPARSE])
@pytest.mark.parametrize("retention", [None, 0])
@EITHER_SCHEDULER
def test_a_burst_over_one_document_loads_it_once(host, layers, retention, async_scheduling):
    sections = {"cache_config": {"prefix_cache_retention_interval": retention}}
    if RELEASE < 30:
        sections = {}
    options = {"async_scheduling": async_scheduling, "sections": sections}
    engine = start_warm(host, [PROMPT], layers, **options)
    for number in range(6):
        engine.add(str(-number), DOCUMENT + [100 + number] * 11, 3)
    run(engine)
    assert loaded(engine) == [("0", 32)]
    assert engine.computed_tokens == 1 + 6 * (11 + 2)


def test_copies_of_a_prompt_that_ends_with_a_chunk_load_it_once(host):
    engine = start_warm(host, [DOCUMENT])
    for name in "abcd":
        engine.add(name, DOCUMENT)
    run(engine)
    assert loaded(engine) == [("a", 32)]


def test_a_follower_loads_only_what_it_has_of_its_own(host):
    prompts = {name: DOCUMENT + [ord(name)] * 17 for name in "abc"}
    engine = start_warm(host, prompts.values())
    for name, prompt in prompts.items():
        engine.add(name, prompt)
    run(engine)
    assert loaded(engine) == [("a", 48), ("b", 16), ("c", 16)]
    assert [len(jobs.loads) for jobs in engine.jobs if jobs.loads] == [1, 2]


@pytest.mark.parametrize(
    ("layers", "prefix_caching"),
    [([FULL], False), *(pytest.param(*each.values, True, marks=each.marks) for each in SPARSE)],
)
def test_no_request_waits_for_blocks_that_it_could_not_share(host, layers, prefix_caching):
    prompts = [DOCUMENT + [number] * 17 for number in (100, 101)]
    engine = start_warm(host, prompts, layers, prefix_caching=prefix_caching)
    for prompt in prompts:
        engine.add(next(names), prompt)
    engine.step()
    assert len(loads(engine)) == 2


def test_a_request_with_another_prefix_goes_past_those_that_wait_for_a_leader(host):
    engine = start_warm(host, [PROMPT, [7] * 33])
    stick(host)
    engine.add("leader", PROMPT)
    follower = engine.add("follower", PROMPT)
    engine.add("other hit", [7] * 33)
    run(engine, engine.add("miss", [8] * 33).is_finished)
    assert loaded(engine) == [("leader", 32), ("other hit", 32)]
    assert not follower.num_computed_tokens


def test_followers_choose_a_new_leader_as_soon_as_theirs_is_aborted(host):
    engine = start_warm(host, [PROMPT])
    stick(host)
    for name in "abcd":
        engine.add(name, PROMPT)
    engine.step()
    engine.scheduler.finish_requests("a", RequestStatus.FINISHED_ABORTED)
    engine.step()
    assert loaded(engine) == [("a", 32), ("b", 32)]
    stick(host, False)
    run(engine)
    assert len(loads(engine)) == 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("cause", ["failure", "stall"])
def test_followers_end_although_their_leader_fails_or_is_late(host, cause, ranks):
    engine = start(host, tensor_ranks=ranks)
    serve_and_evict(engine)
    host.copy_failure_rate = float(cause == "failure")
    stick(host, cause == "stall")
    requests = [engine.add(name, PROMPT) for name in "abcd"]
    engine.step()
    if cause == "stall":
        host.stall()
        host.pass_time(STALL_S + 0.1)
    for _ in range(4):
        engine.step()
    assert all(request.is_finished() for request in requests)
    assert loaded(engine) == [("a", 32)]


# The order of the queue


@EITHER_SCHEDULER
@pytest.mark.parametrize("streams", [0, 4])
def test_a_hits_first_token_comes_at_most_two_steps_after_that_of_vllms_own(
    host, async_scheduling, streams
):
    engine = start_warm(host, [PROMPT], async_scheduling=async_scheduling)
    for number in range(streams):
        engine.add(next(names), [100 + number] * 5, 60)
    for _ in range(4):
        engine.step()
    ours = steps_to_first_token(engine, PROMPT)
    for _ in range(4):
        engine.step()
    own = steps_to_first_token(engine, PROMPT)
    assert len(loads(engine)) == 1 and own < ours <= own + 1 + async_scheduling


def test_a_load_keeps_its_seat_from_the_misses_behind_it(host):
    engine = start_warm(host, [PROMPT], max_requests=2)
    stick(host)
    hit = engine.add("hit", PROMPT)
    misses = [engine.add(next(names), [number] * 9, 30) for number in (100, 101)]
    run(engine, lambda: misses[0].num_output_tokens == 5)
    stick(host, False)
    run(engine, hit.is_finished)
    assert misses[0].num_output_tokens < 10 and not misses[1].num_output_tokens


def test_a_step_asks_about_no_more_of_a_backlog_than_there_are_seats(host, monkeypatch):
    prompts = [[number] * 33 for number in range(1, 4)]
    engine = start_warm(host, prompts, max_requests=4)
    stick(host)
    for prompt in prompts * 20:
        engine.add(next(names), prompt)
    connector, asked = engine.scheduler.connector, []
    ask = connector.get_num_new_matched_tokens
    monkeypatch.setattr(
        connector, "get_num_new_matched_tokens", lambda *it: asked.append(it) or ask(*it)
    )
    engine.step()
    assert (len(loads(engine)), len(asked)) == (3, 4 + 1)


@pytest.mark.parametrize("urgent_prompt", [[50] * 33, [1] * 33], ids=["miss", "hit"])
def test_an_urgent_request_goes_before_a_backlog_of_hits(host, urgent_prompt):
    prompts = [[number] * 33 for number in range(1, 12)]
    engine = start_warm(host, prompts, max_requests=2, sections=PRIORITY)
    backlog = [engine.add(next(names), prompt, 5, priority=1) for prompt in prompts[1:]]
    engine.step()
    urgent = engine.add("urgent", urgent_prompt, priority=0)
    run(engine, urgent.is_finished)
    assert sum(request.num_output_tokens > 0 for request in backlog) <= 3
    assert not any(request.is_finished() for request in backlog[2:])


def test_only_the_loaded_hit_passes_an_urgent_request_that_needs_its_blocks(host):
    engine = start_warm(host, [PROMPT[:33]], spare_blocks=0, sections=PRIORITY)  # 24 blocks
    engine.add("hit", PROMPT[:33], 5, priority=1)
    run(engine, lambda: loads(engine))
    urgent = engine.add("urgent", [7] * 70, priority=0)
    short = engine.add("short", [8] * 3, 5, priority=2)
    run(engine, lambda: urgent.num_computed_tokens or short.num_computed_tokens)
    assert urgent.num_computed_tokens


def test_a_load_leaves_the_blocks_that_a_running_request_is_about_to_need(host):
    engine = start_warm(host, [PROMPT[:33]], spare_blocks=0)  # 24 blocks, and 9 for the hit
    running = engine.add("running", [7] * 58, 30)
    run(engine, lambda: running.num_tokens == 60)  # its next step has the last of 15
    engine.add("hit", PROMPT[:33])
    run(engine, running.is_finished)
    assert not loads(engine) and not host.seen["preemptions"]
    run(engine)
    assert loaded(engine) == [("hit", 32)]


@pytest.mark.skipif(RELEASE < 34, reason="vLLM 0.34 brought the setting")
@pytest.mark.parametrize("limit", [1, 5])
def test_the_users_limit_of_loads_takes_the_place_of_the_seats(host, limit):
    prompts = [[number] * 33 for number in range(1, 9)]
    sections = {"scheduler_config": {"max_num_inflight_kv_loads": limit}}
    engine = start_warm(host, prompts, max_requests=2, sections=sections)
    stick(host)
    for prompt in prompts:
        engine.add(next(names), prompt)
    for _ in range(3):
        engine.step()
    assert len(loads(engine)) == limit


def test_aborted_loads_that_are_stuck_leave_room_to_recompute(host):
    prompts = [[number] * 33 for number in range(1, 4)]
    engine = start_warm(host, prompts, spare_blocks=8)
    stick(host)
    for prompt in prompts:
        request = engine.add(next(names), prompt)
        engine.step()
        engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    assert len(loads(engine)) == 1


# What vLLM need not wait for


@EITHER_SCHEDULER
def test_a_failed_load_frees_its_blocks_behind_a_request_that_needs_them(host, async_scheduling):
    prompts = [[number] * 65 for number in (1, 2)]  # 17 blocks each, of 24
    engine = start_warm(host, prompts, spare_blocks=0, async_scheduling=async_scheduling)
    stick(host)
    requests = [engine.add(next(names), prompt) for prompt in prompts]
    run(engine, lambda: loads(engine))
    stick(host, False)
    host.run_copies()
    engine.core.reset_prefix_cache(True)  # the first starts again, and the second loads meanwhile
    host.copy_failure_rate = 1
    run(engine)
    assert len(loads(engine)) == 2 and all(request.is_finished() for request in requests)


def test_vllm_is_told_what_it_need_not_wait_for_or_do_without(host):
    (connector,) = start(host).connectors
    assert not connector.has_unordered_loads and not connector.supports_divergent_local_hybrid_hits
    connector.give_up(Error("it cannot cache this model"))
    assert connector.supports_divergent_local_hybrid_hits


# Streams


def open_stream(engine, prompt):
    stream = engine.add("stream", prompt, resumable=True)
    run(engine, lambda: stream.status == RequestStatus.WAITING_FOR_STREAMING_REQ)
    return stream


def test_an_open_stream_stops_no_load(host):
    engine = start_warm(host, [PROMPT])
    open_stream(engine, [7] * 9)
    run(engine, engine.add("hit", PROMPT).is_finished)
    assert loaded(engine) == [("hit", 32)]


def test_a_loaded_hit_gives_up_the_blocks_that_a_stream_needs_to_go_on(host):
    engine = start_warm(host, [PROMPT], spare_blocks=0)
    stream = open_stream(engine, [7] * 9)
    stick(host)
    hit = engine.add("hit", DOCUMENT + [8] * 30)
    run(engine, lambda: loads(engine))
    engine.add("stream", [7] * 50, resumable=True)  # which takes the room for the hit's own part
    run(engine, lambda: stream.num_computed_tokens > 50)
    stick(host, False)
    run(engine, lambda: host.seen["loads"])
    engine.add("stream", [7] * 20, resumable=True)
    run(engine, lambda: stream.num_computed_tokens > 70)
    engine.scheduler.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
    run(engine)
    engine.check_idle()
    assert hit.is_finished()
