"""LMCache through its own vLLM adapters, without an engine. Runs in .venv-lmcache."""

import itertools
import time

import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from benchmarks.support.carriers import Carrier
from kvshm._bench.workload import PagedKV, check_moved

_POLL_S = 0.00005  # a sleep, so that its own threads get the interpreter
_PATIENCE_S = 60


class LMCache(Carrier):
    def __init__(self, geometry, max_tokens, url, server_pid):
        super().__init__("LMCache", PagedKV(geometry, max_tokens), server_pid)
        one_rank = adapters.ParallelStrategy(False, 1, 0, 1, 1, 1)
        common = zmq.Context.instance(), "bench", geometry.block_size, one_rank
        settings = {"lmcache.mp.mp_transfer_mode": "engine_driven"}  # its faster mode on a CPU
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([url], *common, extra_config=settings)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, *common, extra_config=settings)
        layers = {f"layer.{number}": layer for number, layer in enumerate(self.kv.layers)}
        self._worker.register_kv_caches(layers, layout_hints={"kv_layout": "HND"})
        self._requests = map(str, itertools.count())

    def prepare(self, tokens):
        super().prepare(tokens)
        self._packed = pack_token_ids(self.prompt.tokens.tolist())
        self._request = next(self._requests)

    def store(self):
        self._worker.submit_store_request(self._request, self._op(self.prompt.sources), None)
        return self._moved(self._worker.store_futures)

    def before_retrieve(self):
        """Its retrieve reads what a lookup has locked. That is also the proof of the store."""
        self._end_request()
        check_moved(self._lookup(self._packed), self.prompt, self.name)

    def retrieve(self):
        op = self._op(self.prompt.destinations)
        self._worker.submit_retrieve_request(self._request, op, None)
        return self._moved(self._worker.retrieve_futures)

    def check(self):
        self._end_request()
        super().check()

    def time_lookups(self, tokens, count):
        """Of the last prompt's first tokens. Packing them and unlocking are left out."""
        packed, seconds = pack_token_ids(self.prompt.tokens[:tokens].tolist()), []
        for _ in range(count):
            start = time.perf_counter()
            found = self._lookup(packed)
            seconds.append(time.perf_counter() - start)
            if found != tokens:
                raise RuntimeError(f"LMCache found {found} of {tokens} tokens")
            self._scheduler.free_lookup_locks(packed, 0, tokens, self._request)
            self._end_request()
            time.sleep(0.002)  # so that its server has done with those before the next one
        return seconds

    def close(self):
        self._worker.shutdown()
        self._scheduler.shutdown()

    def _op(self, blocks):
        return adapters.LoadStoreOp(self._packed, [blocks.tolist()], 0, len(self.prompt.tokens))

    def _moved(self, futures):
        entry = futures.pop(self._request)
        future = entry[0] if isinstance(entry, tuple) else entry
        return len(self.prompt.tokens) if future.result(timeout=_PATIENCE_S) else 0

    def _lookup(self, packed):
        self._scheduler.maybe_submit_lookup_request(self._request, packed)
        while (found := self._scheduler.check_lookup_result(self._request)) is None:
            time.sleep(_POLL_S)
        return found

    def _end_request(self):
        self._scheduler.end_session(self._request)
        self._scheduler.cleanup_lookup_result(self._request)
        self._request = next(self._requests)
