"""A kvshm client for a `Remote` to run, with Llama-3.1-8B's KV registered on each route."""

import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.support.carriers import ROUTES, KVShm
from kvshm._bench.geometry import LLAMA_8B
from kvshm._bench.workload import PagedKV


class Routes:
    def __init__(self, tokens, url, server_pid):
        self._tokens = tokens
        kv = PagedKV(LLAMA_8B, tokens)
        self._carriers = {route: KVShm(route, kv, url, server_pid) for route in ROUTES}
        self._stop = threading.Event()
        self._background = ThreadPoolExecutor(1)

    def on(self, route, method, *arguments):
        return getattr(self._carriers[route], method)(*arguments)

    def start_copying(self, route):
        """Store and retrieve without a pause. The bytes are checked at the end, to leave none."""
        carrier = self._carriers[route]
        carrier.prepare(self._tokens)
        self._stop.clear()
        self._copying = self._background.submit(self._copy_until_stopped, carrier)

    def stop_copying(self):
        """Returns the round trips made."""
        self._stop.set()
        return self._copying.result()

    def close(self):
        self._stop.set()
        self._background.shutdown()
        for carrier in self._carriers.values():
            carrier.close()

    def _copy_until_stopped(self, carrier):
        round_trips = 0
        while not (round_trips and self._stop.is_set()):
            carrier.prompt.tokens[0] += 1  # a new first token changes every key
            carrier.timed("store")
            carrier.timed("retrieve")
            round_trips += 1
        carrier.check()
        return round_trips
