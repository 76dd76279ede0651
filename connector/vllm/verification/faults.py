"""kvshm's connector, with the faults that `kvshm verify` makes on purpose.

vLLM loads it by this module's path. It differs from the usual one only for a request that names a
`Fault`, and relies on there being one request at a time.
"""

import enum
from typing import Any

from msgspec.structs import replace

from kvshm.connector.vllm import connector
from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.step_messages import Jobs

FAULT_KEY = "kvshm_fault"  # in a request's `extra_args`
CHUNK_KEY = "chunk_tokens"  # in a reply's `kv_transfer_params`


class Fault(enum.StrEnum):
    ERASE_KV = enum.auto()  # every worker fills all of its KV memory with zeros
    FAIL_LOAD = enum.auto()  # the load asks for keys that the server lacks
    SWAP_LOAD = enum.auto()  # the load asks for the keys of the one before it


class _ErasingJobs(Jobs):
    """The work of a step that begins by erasing the KV."""


class KVShmConnector(connector.KVShmConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        self._fault: str | None = None
        self._last_keys = b""
        self._kv_caches: dict[str, Any] = {}
        super().__init__(vllm_config, role, kv_cache_config)

    # The scheduler

    def on_new_request(self, request: Any) -> None:
        self._fault = (request.sampling_params.extra_args or {}).get(FAULT_KEY)
        super().on_new_request(request)

    def build_connector_meta(self, scheduler_output: Any) -> Jobs:
        jobs = super().build_connector_meta(scheduler_output)
        for job in jobs.loads:
            if job.retrieve:
                job.retrieve = replace(job.retrieve, keys=self._keys_to_load(job.retrieve.keys))
        if self._fault == Fault.ERASE_KV:
            self._fault = None
            return _ErasingJobs(**vars(jobs))
        return jobs

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        """The reply gains the size of the engine's chunks, which depends on its blocks."""
        side = self.scheduler_side
        state = side.states.get(request.request_id) if isinstance(side, CachingScheduler) else None
        size = {CHUNK_KEY: state.keys.blocks.chunk_tokens} if state and state.keys else None
        return super().request_finished(request, block_ids)[0], size

    request_finished_all_groups = request_finished

    def _keys_to_load(self, keys: bytes) -> bytes:
        if self._fault == Fault.FAIL_LOAD:
            return bytes(len(keys))
        if self._fault != Fault.SWAP_LOAD:
            self._last_keys = keys
        return self._last_keys

    # A worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._kv_caches = kv_caches
        super().register_kv_caches(kv_caches)

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        if isinstance(connector_metadata, _ErasingJobs):
            for layer in self._kv_caches.values():
                for tensor in layer if isinstance(layer, list | tuple) else [layer]:
                    tensor.zero_()
        super().bind_connector_metadata(connector_metadata)
