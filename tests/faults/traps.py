"""Wrappers that make a test's child misbehave, once, at one step of the protocol.

A step is a moment and a subject. The moments are `got` (the server has read a request),
`answering` (it has handled it), `heard` (the client has read the reply) and `copying`.
"""

import ctypes
import signal
import threading
from typing import NamedTuple

from kvshm.server.service import Service
from kvshm.transport.client.channel import Channel
from kvshm.transport.client.connection import Connection
from kvshm.transport.copy import host_copy
from kvshm.transport.cuda.copier import CudaCopier
from kvshm.transport.protocol import messages
from kvshm.transport.routes.route import Direct

DELAY_S = 1.0

_armed = {}
_direction = None  # of the transfer that began last


class Step(NamedTuple):
    side: str
    moment: str
    subject: str

    def __str__(self):
        return "-".join(self)


def requests_of(route):
    """In the order in which a client registers, stores, loads and leaves."""
    transfers = {
        "mapped": "Store Commit Retrieve Release",
        "ring": "Probe Copy_store Commit Copy_load Release",
        "cuda_ipc": "Probe Copy_store Commit Copy_load",
    }
    return ["Register", *transfers[route.transport].split(), "Unregister"]


def is_awaited(route, request):
    """Whether any call of the client's depends on its answer."""
    one_way = (route.transport, request) == ("mapped", "Release")
    return request not in ("Heartbeat", "Unregister") and not one_way


def steps_of(route):
    steps = []
    for request in requests_of(route):
        steps.append(Step("server", "got", request))
        if request.startswith("Copy"):
            steps.append(Step("server", "answering", request))
        if is_awaited(route, request):
            steps.append(Step("client", "heard", request))
    copiers = {"mapped": ["client"], "ring": ["client", "server"], "cuda_ipc": ["server"]}
    for side in copiers[route.transport]:
        steps += [Step(side, "copying", direction) for direction in ("store", "load")]
    return steps


def arm(moment, subject, action="stop"):
    global _direction
    _direction = None  # a ring's test copy is not the one to stop in
    _armed[moment, subject] = action


def is_armed():
    return bool(_armed)


def hold_stores(monkeypatch):
    """In this process, the copy of a `mapped` store waits for the event that is returned."""
    release, begin = threading.Event(), Direct.begin

    def held(end, direction, *arguments):
        assert direction == "load" or release.wait(60)
        return begin(end, direction, *arguments)

    monkeypatch.setattr(Direct, "begin", held)
    return release


def watch_server():
    handle = Service.handle

    def watched(service, session, body, respond):
        subject = _subject(body)

        def answer(reply):
            action = _spring("answering", subject)
            if action == "delay":
                threading.Timer(
                    DELAY_S, service.sessions._runtime.post, [lambda: respond(reply)]
                ).start()
                return
            for _ in range({"drop": 0, "duplicate": 2}.get(action, 1)):
                respond(reply)

        _spring("got", subject)
        handle(service, session, body, answer)

    Service.handle = watched
    _watch_copies()


def watch_client():
    send, on_reply, subjects = Channel.send_together, Connection.on_reply, {}

    def sending(channel, requests):
        send(channel, requests)
        subjects.update((request_id, _subject(body)) for body, request_id in requests)

    def hearing(connection, reply):
        _spring("heard", subjects.pop(reply.id, None))
        on_reply(connection, reply)

    Channel.send_together, Connection.on_reply = sending, hearing
    _watch_copies()


def _watch_copies():
    """Spring with a part of the bytes copied."""
    submit_on_host, submit = host_copy.submit, CudaCopier._submit

    def on_host(plan, **options):
        if ("copying", _direction) in _armed:
            ctypes.memmove(int(plan.destinations[0]), int(plan.sources[0]), int(plan.sizes[0]) // 2)
            _spring("copying", _direction)
        return submit_on_host(plan, **options)

    def on_device(copier, plan):
        if ("copying", _direction) in _armed:
            submit(copier, plan.part(0, (len(plan.sizes) + 1) // 2))
            _spring("copying", _direction)
        submit(copier, plan)

    host_copy.submit, CudaCopier._submit = on_host, on_device


def _subject(body):
    global _direction
    request = body.request if isinstance(body, messages.Copy) else body
    ways = {messages.Store: "store", messages.Retrieve: "load"}
    _direction = ways.get(type(request), _direction)
    return type(body).__name__ if request is body else f"Copy_{_direction}"


def _spring(moment, subject):
    action = _armed.pop((moment, subject), None)
    if action == "stop":
        signal.raise_signal(signal.SIGSTOP)  # at this thread, so that it runs no further
    if action == "raise":
        raise RuntimeError("a planted fault")
    return action
