"""Wrappers that make a test's child misbehave, once, at one step of the protocol.

A step is a moment and a subject. The moments are `got` (the server has read a request),
`answering` (it has handled it), `heard` (the client has read the reply) and `copying`.
"""

import ctypes
import signal
import threading
from typing import NamedTuple

from kvshm.server.service import Service
from kvshm.transport import host_copy, messages
from kvshm.transport.cuda.copier import CudaCopier
from kvshm.transport.session import Session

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
    if route.transport == "mapped":
        return ["Register", "Store", "Commit", "Retrieve", "Release", "Unregister"]
    names = "Register Probe Store Copy_store Commit Retrieve Copy_load Unregister"
    return names.split()


def steps_of(route):
    steps = []
    for request in requests_of(route):
        steps.append(Step("server", "got", request))
        if request.startswith("Copy"):
            steps.append(Step("server", "answering", request))
        if request != "Unregister":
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


def watch_server():
    handle = Service.handle

    def watched(service, session, body, respond):
        subject = _subject(body)

        def answer(reply):
            action = _spring("answering", subject)
            if action == "delay":
                threading.Timer(DELAY_S, service.sessions._post, [lambda: respond(reply)]).start()
                return
            for _ in range({"drop": 0, "duplicate": 2}.get(action, 1)):
                respond(reply)

        _spring("got", subject)
        handle(service, session, body, answer)

    Service.handle = watched
    _watch_copies()


def watch_client():
    call = Session.call

    def watched(session, body, *arguments, **options):
        subject = _subject(body)
        answer = call(session, body, *arguments, **options)
        _spring("heard", subject)
        return answer

    Session.call = watched
    _watch_copies()


def _watch_copies():
    """Spring with a part of the bytes copied."""
    native, submit = host_copy._native_copy, CudaCopier._submit

    def on_host(destinations, sources, sizes, *options):
        if ("copying", _direction) in _armed:
            ctypes.memmove(int(destinations[0]), int(sources[0]), int(sizes[0]) // 2)
            _spring("copying", _direction)
        native(destinations, sources, sizes, *options)

    def on_device(copier, plan):
        if ("copying", _direction) in _armed:
            submit(copier, plan.part(0, (len(plan.sizes) + 1) // 2))
            _spring("copying", _direction)
        submit(copier, plan)

    host_copy._native_copy, CudaCopier._submit = on_host, on_device


def _subject(body):
    global _direction
    _direction = {messages.Store: "store", messages.Retrieve: "load"}.get(type(body), _direction)
    return f"Copy_{body.direction}" if isinstance(body, messages.Copy) else type(body).__name__


def _spring(moment, subject):
    action = _armed.pop((moment, subject), None)
    if action == "stop":
        signal.raise_signal(signal.SIGSTOP)  # at this thread, so that it runs no further
    if action == "raise":
        raise RuntimeError("a planted fault")
    return action
