"""Faults of the server under an engine's steady requests, for the tests and the benchmark."""

import threading
import time
from dataclasses import dataclass

from tests.engine import inside
from tests.engine.harness import connector, prompt

PROMPTS = [prompt(seed) for seed in range(3)]
FAULTS = ["sigkill", "sigstop", "quick restart", "slow restart", "no server at start"]
HEARTBEAT_S = 2.0  # a quick restart falls between two heartbeats, and a slow one spans several
# vLLM's own cache would answer all of the traffic, which leaves no idle moment to empty it in.
UNDER_TRAFFIC = {"enable_prefix_caching": False}
_DOWN_S = {"sigkill": 1.0, "sigstop": 5.0, "slow restart": 5.0, "no server at start": 1.0}
_PATIENCE_S = 60


@dataclass
class Served:
    number: int  # of the prompt
    started: float
    ended: float
    reply: inside.Reply


@dataclass
class Outage:
    served: list[Served]
    began: float
    server_ready: float
    first_hit: Served  # of a request sent after the server was ready


class Traffic:
    """One request after another, with no pause for stores to end."""

    def __init__(self, engine):
        self.served, self._failure, self._stop = [], None, threading.Event()
        self._thread = threading.Thread(target=self._run, args=[engine], daemon=True)

    def _run(self, engine):
        try:
            while not self._stop.is_set():
                number, started = len(self.served) % len(PROMPTS), time.monotonic()
                (reply,) = engine.call(inside.generate, [PROMPTS[number]])
                self.served.append(Served(number, started, time.monotonic(), reply))
        except Exception as error:
            self._failure = error

    def next_request(self, hit=False):
        """The first to be sent from now on, or the first of those that hits."""
        now = time.monotonic()
        while not self._failure:
            for served in self.served:
                if served.started >= now and (served.reply.cached_tokens or not hit):
                    return served
            assert time.monotonic() < now + _PATIENCE_S, "no hit" if hit else "no reply"
            time.sleep(0.01)
        raise self._failure

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join(_PATIENCE_S)
        if self._failure:
            raise self._failure


def start_engine(fault, server, host, model, transport="auto", **options):
    if fault == "no server at start":
        server.stop()
    transfer = connector(server.url, heartbeat_interval=HEARTBEAT_S, transport=transport)
    return host.start(model, kv_transfer_config=transfer, **UNDER_TRAFFIC | options)


def inflict(fault, server, engine):
    """Raises if a request fails or hangs, or if hits do not return."""
    with Traffic(engine) as traffic:
        if fault != "no server at start":
            traffic.next_request(hit=True)
        began = time.monotonic()
        if fault == "sigstop":
            server.pause()
        elif fault == "slow restart":
            server.stop()
        elif fault != "no server at start":
            server.kill()
        if fault in _DOWN_S:
            time.sleep(_DOWN_S[fault])
            traffic.next_request()
        if fault == "sigstop":
            server.resume()
        else:
            server.start()
        server_ready = time.monotonic()
        first_hit = traffic.next_request(hit=True)
        for _ in PROMPTS:
            traffic.next_request(hit=True)
    engine.call(inside.settle)
    return Outage(traffic.served, began, server_ready, first_hit)
