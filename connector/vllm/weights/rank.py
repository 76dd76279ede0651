"""What one rank knows of its weights, as the calls come that may change them.

An engine that is known by its files digests nothing until the first such call. Just before it, the
rank digests its *original* weights, so that it can tell afterwards whether they are still there.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.model.drafts import has_draft_kv
from kvshm.connector.vllm.step_messages import RankWeights
from kvshm.connector.vllm.weights import layers
from kvshm.connector.vllm.weights.calls import Effect
from kvshm.shm_layout.errors import Error

log = logging.getLogger(__name__)

_LEAVE_THEM_ALONE = Effect.HARMLESS, Effect.LOADS_ADAPTER, Effect.SLEEPS, Effect.WAKES


class _Look(NamedTuple):
    digest: bytes  # empty if the weights could not be read
    gap: str  # why the digest does not cover them all


class WeightWatch:
    """Calls may nest, as when a sent function reloads the weights. The outermost one digests."""

    def __init__(
        self, config: manifest.Config, has_files: bool, on_update: Callable[[], None]
    ) -> None:
        self.report = RankWeights(has_files=has_files)
        self._config, self._on_update = config, on_update
        self._original: _Look | None = None
        self._latest: _Look | None = None
        self._unchecked: set[Effect] = set()  # of the calls since the latest look
        self._open_calls = 0
        self._is_asleep = self._is_in_update = False

    def digest_original(self, worker: manifest.Worker) -> None:
        if not (self._latest or self._unchecked or self._is_asleep):
            self._original = self._latest = look = self._look(worker)
            self.report = dataclasses.replace(self.report, digest=look.digest, gap=look.gap)

    def before_call(self, worker: manifest.Worker, effect: Effect) -> None:
        self._open_calls += 1
        if effect in _LEAVE_THEM_ALONE:
            return
        self.digest_original(worker)
        self._unchecked.add(effect)
        for model in _models(worker).values():
            layers.digest_drops_from_now(model)
            if discards_memory(worker, effect):
                layers.forget_drops(model)

    def after_call(self, worker: manifest.Worker, effect: Effect, has_succeeded: bool) -> None:
        self._open_calls -= 1
        if effect in (Effect.SLEEPS, Effect.DISCARDS):
            self._is_asleep = True  # even if it failed halfway
        elif has_succeeded and effect is Effect.WAKES:
            self._is_asleep = False
        elif has_succeeded and effect in (Effect.UPDATES, Effect.ENDS_UPDATE, Effect.REPLACES):
            self._is_in_update = effect is Effect.UPDATES
        self._check(worker)

    def look_again(self, worker: manifest.Worker) -> None:
        """Something may have written to the weights with no call."""
        if self._latest:
            self._unchecked.add(Effect.ANYTHING)
            self._check(worker)

    def _check(self, worker: manifest.Worker) -> None:
        if self._open_calls or not self._unchecked:
            return
        updates = self.report.updates + 1
        if self._is_asleep or self._is_in_update:
            if not self.report.is_changing:
                self._tell(RankWeights(updates, is_original=False, is_changing=True))
            return
        look = self._look(worker)
        # Of all calls, only a sent function is taken to leave alone what the digest cannot see.
        is_telling = not look.gap or bool(look.digest and self._unchecked == {Effect.ANYTHING})
        if not is_telling:
            self._original = None
        if not is_telling or look != self._latest or self.report.is_changing:
            self._tell(RankWeights(updates, look == self._original, look.digest, look.gap))
        self._latest, self._unchecked = look, set()

    def _tell(self, report: RankWeights) -> None:
        self.report = dataclasses.replace(report, has_files=self.report.has_files)
        self._on_update()

    def _look(self, worker: manifest.Worker) -> _Look:
        try:
            _check_holds_its_weights(self._config)
            models = _models(worker)
            if has_draft_kv(self._config) and "draft" not in models and _drafts(self._config):
                raise Error("vLLM does not show its drafter's weights")
            if worker.device.type != "cpu":  # an update may have come on any stream
                torch.accelerator.synchronize(worker.device)
            found = layers.digest_models(models)
        except Error as error:
            return _Look(b"", str(error))
        except RuntimeError as error:  # torch's, for a tensor of an odd kind or for lack of memory
            log.warning("kvshm: the weights cannot be digested", exc_info=error)
            return _Look(b"", f"reading them failed with {error!r}")
        return _Look(found.value, found.unseen and f"vLLM has repacked {found.unseen} unseen")


def discards_memory(worker: manifest.Worker, effect: Effect) -> bool:
    return effect is Effect.DISCARDS and worker.device.type != "cpu"  # a CPU ignores sleep


def _models(worker: manifest.Worker) -> dict[str, Any]:
    """The models whose weights the KV depends on."""
    models = {"model": worker.get_model()}
    has_drafter = has_draft_kv(worker.vllm_config) and _drafts(worker.vllm_config)
    if has_drafter and (draft := worker.get_draft_model()) is not None:
        models["draft"] = draft
    return models


def _drafts(config: manifest.Config) -> bool:
    """Whether this rank is in the pipeline's last stage, which has the drafter."""
    parallel = config.parallel_config
    stage_ranks = parallel.world_size // parallel.pipeline_parallel_size
    return bool(parallel.rank % parallel.world_size >= parallel.world_size - stage_ranks)


def _check_holds_its_weights(config: manifest.Config) -> None:
    """Raise `Error` unless the engine's ranks hold all of the weights, and keep them in place."""
    parallel, engram = config.parallel_config, getattr(config, "engram_config", None)
    if parallel.enable_eplb or parallel.enable_elastic_ep:
        raise Error("its experts move between ranks")
    if parallel.data_parallel_size > 1 and config.model_config.is_moe:
        raise Error("other data-parallel engines hold some of its experts")
    if config.offload_config.prefetch.offload_group_size:
        raise Error("its offloaded layers take turns in the same memory")
    if engram is not None:
        raise Error("its n-gram tables may lie outside the model")
