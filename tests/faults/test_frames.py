"""Several requests in one frame."""

import threading

from kvshm.transport.client.transfer import Phase
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol import wire
from kvshm.transport.routes.route import Direct
from tests.faults import raw
from tests.faults.engine import PROMPT_TOKENS, WAIT_S, Engine, tokens
from tests.faults.raw import NAMESPACE, REGISTER, Raw
from tests.support.servers import wait_until


def test_requests_share_frames_in_order_but_a_large_one_goes_alone():
    small, large = m.Heartbeat(), m.Lookup(NAMESPACE, raw.keys(10_000))
    bodies = [small] * (m.MAX_TOGETHER + 2) + [large, small]
    frames = wire.encode_requests([(body, n) for n, body in enumerate(bodies)], 1, b"", 1)
    together = list(map(wire.decode_requests, frames))
    assert list(map(len, together)) == [m.MAX_TOGETHER, 2, 1, 1]
    assert [request.id for each in together for request in each] == list(range(len(bodies)))


def test_each_is_served_in_order_and_a_refusal_spares_the_rest(server):
    with Raw(server) as peer:
        peer.send(REGISTER, m.Commit(99), raw.store(1))
        registered, refused, reserved = peer.receive_together()
        assert (registered.id, refused.id, reserved.id) == (1, 2, 3)
        assert isinstance(refused.body, m.Refusal)
        peer.send(m.Commit(reserved.body.lease), m.Lookup(NAMESPACE, raw.keys(1)))
        assert [reply.body for reply in peer.receive_together()] == [m.Done(1), m.Done(1)]


def test_one_that_waits_holds_up_no_other_answer(server):
    waiting = m.Lookup(NAMESPACE, raw.keys(1), wait_s=m.MAX_LOOKUP_WAIT_S)
    with Raw(server) as peer:
        peer.send(REGISTER, m.Announce(raw.store(1)), raw.store(1), waiting)
        *_, reserved = peer.receive_together()
        peer.send(m.Commit(reserved.body.lease))
        assert {peer.receive().id, peer.receive().id} == {4, 5}


def test_a_frame_of_too_many_is_refused_whole(server):
    with Raw(server) as peer:
        peer.send(REGISTER, *[m.Heartbeat()] * m.MAX_TOGETHER)
        assert "limit" in peer.receive().body.reason
        assert peer.refusal(m.Heartbeat()) == m.NO_SESSION


def test_a_commit_that_has_gathered_behind_a_copy_that_hangs_still_goes(server, monkeypatch):
    turns, begin = threading.Semaphore(0), Direct.begin

    def held(*arguments):
        copied = begin(*arguments)

        def wait():
            assert turns.acquire(timeout=2 * WAIT_S)
            copied()

        return wait

    monkeypatch.setattr(Direct, "begin", held)
    with Engine(server.url, width=64) as own:
        first, second = (own.client.store(tokens(n), range(own.kv.blocks)) for n in (1, 2))
        wait_until(lambda: second.phase is Phase.COPYING)
        turns.release()
        assert (first.result(WAIT_S), second.done()) == (PROMPT_TOKENS, False)
        turns.release()
