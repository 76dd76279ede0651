"""A worker's side: run the scheduler's jobs in the background, and report each exactly once.

vLLM learns of a load through its transfer results, at once if the load is late. The scheduler's
side learns that a job has ended, and frees its blocks, only when nothing can write to them.
"""

import logging
import platform
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvshm.connector import engine, tensors
from kvshm.connector.transfers import Headless, Transfer, Transfers
from kvshm.connector.vllm import compat
from kvshm.connector.vllm.identity import digest
from kvshm.connector.vllm.metadata import Jobs, LoadJob, Progress, Shard, StoreJob
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.stats import Recorder
from kvshm.shm_layout.errors import Error
from kvshm.transport.plan import Direction, Ints

log = logging.getLogger(__name__)

_IDLE_PAUSE_S = 0.0002


@dataclass
class _Running:
    direction: Direction
    transfer: Transfer
    started_at: float
    request_id: str | None = None  # of a load that vLLM has not been told about


class WorkerSide:
    def __init__(
        self,
        config: Any,
        kv_cache_config: Any,
        settings: Settings,
        endpoint: engine.Endpoint,
    ) -> None:
        self._config, self._kv_cache_config, self._settings = config, kv_cache_config, settings
        self._endpoint = endpoint
        self.stats = Recorder(counts_tokens=config.parallel_config.rank == 0)
        self._shard = Shard(problem="vLLM gave the connector no KV tensors")
        self._tensors: tensors.PagedTensors | None = None
        self._transfers: Transfers | None = None
        self._waiting = Jobs()
        self._running: dict[int, _Running] = {}
        self._progress = Progress()
        self._last_failure = ""

    def register(self, kv_caches: dict[str, Any]) -> None:
        self.disconnect()
        try:
            self._tensors = self._describe(kv_caches)
        except Error as error:
            self._tensors, self._shard = None, Shard(problem=str(error))
            return
        signature = digest(self._tensors.signature, self._backends(), _processor(self._tensors))
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
        self._shard = Shard(self._tensors.memory.block_bytes, signature, host)
        self.connect()

    def connect(self) -> None:
        if self._tensors and not self._transfers:
            rank, transport = self._config.parallel_config.rank, self._settings.transport
            self._transfers = engine.open_transfers(
                self._endpoint, rank, self._tensors, transport, server_may_write=True
            )

    def disconnect(self) -> None:
        if self._transfers:
            self._transfers.close()
        self._transfers = None

    def accept(self, jobs: Jobs) -> None:
        self.start_stores()  # the last step's: a runner may skip wait_for_save on an early stage
        self._waiting.idle = jobs.idle
        self._waiting.loads += jobs.loads
        self._waiting.stores += jobs.stores
        if jobs.wants_shards:
            self._progress.shards[self._config.parallel_config.rank] = self._shard

    def start_loads(self) -> None:
        loads, self._waiting.loads = self._waiting.loads, []
        for job in loads:
            if self._transfers and job.retrieve:
                transfer = self._transfers.load(job.retrieve, _arrays(job), whole=True)
            else:
                transfer = _failed("the load no longer matches its request's blocks")
            self._running[job.number] = _Running(
                Direction.LOAD, transfer, time.monotonic(), job.request_id
            )

    def start_stores(self) -> None:
        """Call once the step's compute is queued."""
        stores, self._waiting.stores = self._waiting.stores, []
        for job in stores:
            if self._transfers:
                transfer = self._transfers.store(job.store, _arrays(job))
            else:
                transfer = _failed("the KV cache is asleep")
            self._running[job.number] = _Running(Direction.STORE, transfer, time.monotonic())

    def results(self) -> KVConnectorTransferResults:
        if self._waiting.idle and any(each.request_id for each in self._running.values()):
            time.sleep(_IDLE_PAUSE_S)  # an engine that spins would keep the GIL from the load
        results = KVConnectorTransferResults()
        for number, running in list(self._running.items()):
            transfer = running.transfer
            if not transfer.done():
                if self._transfers and not self._transfers.is_overdue(transfer):
                    continue
                Transfers.abandon(transfer)
            done = transfer.done()
            succeeded = done and self._check_outcome(running)
            if running.request_id is not None or running.direction is Direction.STORE:
                tokens = transfer.result() if succeeded else None
                self.stats.transfer(
                    running.direction, tokens, time.monotonic() - running.started_at
                )
            if running.request_id is not None:
                results.finished_recving.add(running.request_id)
                if not succeeded:
                    results.failed_recving.add(running.request_id)
                running.request_id = None
            # An abandoned store is never committed, so its source is free at once.
            if done or running.direction is Direction.STORE:
                del self._running[number]
                self._progress.ended.append(number)
        return results

    def take_progress(self) -> Progress | None:
        progress, self._progress = self._progress, Progress()
        return progress if progress.ended or progress.shards else None

    def _check_outcome(self, running: _Running) -> bool:
        if running.transfer.cancelled():
            return False
        error = running.transfer.exception()
        # The link warns of an outage itself, and a fault that repeats is worth one line.
        is_news = not isinstance(error, Headless) and str(error) != self._last_failure
        if error and is_news and self._transfers and self._transfers.healthy:
            self._last_failure = str(error)
            log.warning("kvshm: a %s failed, and inference goes on: %s", running.direction, error)
        return not error

    def _describe(self, kv_caches: dict[str, Any]) -> tensors.PagedTensors:
        from vllm.model_executor.layers.attention import PrefillPrefixLMAttention  # workers only

        # On 0.35 nothing in the scheduler's configuration tells of these layers.
        attention = self._config.compilation_config.static_forward_context.values()
        if any(isinstance(layer, PrefillPrefixLMAttention) for layer in attention):
            raise Error("the model has no causal KV cache")
        groups = []
        for group in self._kv_cache_config.kv_cache_groups:
            layers = []
            for name, spec in compat.layer_specs(group).items():
                tensor = kv_caches.get(name)
                if tensor is None or len(tensor.shape) != 4 or spec.num_states % tensor.shape[2]:
                    raise Error(
                        f"the KV of layer {name} is not paged as [block, head, token, data]"
                    )
                # A kernel may see one of the scheduler's blocks as several smaller ones.
                layers.append((tensor, spec.num_states // tensor.shape[2]))
            groups.append(layers)
        return tensors.describe(groups, self._kv_cache_config.num_blocks)

    def _backends(self) -> list[str]:
        """The backend decides what the bytes within a page mean."""
        layers = self._config.compilation_config.static_forward_context.values()
        backends = (
            layer.get_attn_backend() for layer in layers if hasattr(layer, "get_attn_backend")
        )
        return sorted({f"{backend.__module__}.{backend.__qualname__}" for backend in backends})


def _processor(paged: tensors.PagedTensors) -> object:
    """A backend may pack pages for the processor that it runs on."""
    if paged.memory.on_gpu:
        return torch.cuda.get_device_capability(paged.torch_device)
    return platform.machine(), torch.backends.cpu.get_cpu_capability()


def _arrays(job: LoadJob | StoreJob) -> list[Ints]:
    return [np.array(ids, np.int64) for ids in job.block_ids]


def _failed(reason: str) -> Transfer:
    transfer = Transfer(lambda _: 0)
    transfer.set_exception(Error(reason))
    return transfer
