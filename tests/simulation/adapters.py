"""How the simulation drives each release of vLLM.

The oldest release's adapter spells everything out, and each later one overrides what that release
changed. A release that has none gets the newest.
"""

import os

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from dataclasses import asdict

import torch
import vllm
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.worker import utils as worker_utils

RELEASE = vllm.__version_tuple__[1]  # 32 for 0.32


class Release26:
    loses_preempted_steps = True  # it repeats or drops the output of steps that a reset preempts
    cuts_hashes = False  # whether a connector that shortens a prompt drops its stale hashes

    # Configuration

    def register_specs(self, config):
        managers.register_all_kvcache_specs(config)

    def choose_layout(self, config, layout):
        """Each backend has a layout of its own."""

    def resolve_lookahead(self, config):
        """Hashes cover no later token."""

    # Planning the cache

    def choose_state_mode(self, config, is_recurrent):
        is_aligned = is_recurrent and config.cache_config.enable_prefix_caching
        config.cache_config.mamba_cache_mode = "align" if is_aligned else "none"

    def recurrent_layer(self, config, state, has_checkpoints):
        return specs.MambaSpec(**state, mamba_cache_mode=config.cache_config.mamba_cache_mode)

    def attention_layer(self, name, page, window):
        return getattr(specs, f"{name}Spec")(**page, **window)

    def mla_layer(self, page):
        return specs.MLAAttentionSpec(**page)

    def plan(self, config, layers_by_rank, memory):
        """The scheduler's cache configuration, and each rank's."""
        by_rank = kv_cache_utils.get_kv_cache_configs(config, layers_by_rank, memory)
        return kv_cache_utils.generate_scheduler_kv_cache_config(by_rank), by_rank

    def longest_request_blocks(self, config, group):
        spec = group.kv_cache_spec
        return -(-spec.max_memory_usage_bytes(config) // spec.page_size_bytes)

    def share_layer(self, group, name, target):
        group.layer_names.append(name)

    def allocate(self, config, cache_config, kernel_block_tokens):
        """The runner does this itself, in each backend's shape. This is FlashAttention's."""
        tensors, used_bytes = {}, 0
        groups, blocks = cache_config.kv_cache_groups, cache_config.num_blocks
        most_bytes = sum(len(g.layer_names) * g.kv_cache_spec.page_size_bytes for g in groups)
        memory = torch.zeros(blocks * most_bytes, dtype=torch.int8)
        for group in groups:
            by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
            for name in group.layer_names:
                spec = by_layer.get(name, group.kv_cache_spec)
                page = memory[used_bytes:][: blocks * spec.page_size_bytes].view(blocks, -1)
                used_bytes += page.numel()
                if isinstance(spec, specs.MambaSpec):
                    tensors[name] = page[:, None, None]
                else:
                    tokens = kernel_block_tokens or spec.block_size
                    shape = blocks * spec.block_size // tokens, spec.num_kv_heads, tokens, -1
                    tensors[name] = page.view(spec.dtype).view(shape)
        return tensors

    # The scheduler

    def resolve_block_sizes(self, config, cache_config):
        return kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)

    def hasher(self, scheduler):
        return kv_cache_utils.get_request_block_hasher(scheduler.hash_block_size, sha256)

    def cut_hashes(self, request, config, cache_config):
        """A connector that shortens a prompt leaves its hashes as they are."""

    # The runner

    def may_skip_drafter(self, config):
        return not config.use_v2_model_runner

    def checkpoint(self, scheduler, output, name, group, start):
        """After how many tokens, and in which block, a step keeps a state from within it."""

    def finish_forward(self, worker):
        """No hook comes between the model and the drafter."""

    def transfer_results(self, worker, finished):
        return {"finished_recving": worker.get_finished(finished)[1]}

    def request_order(self, names):
        return {"req_ids": names, "req_id_to_index": {name: n for n, name in enumerate(names)}}

    def sleep(self, worker):
        """The connector is not told."""

    def wake_up(self, worker):
        """The connector is not told."""


class Release27(Release26):
    loses_preempted_steps = False


class Release29(Release27):
    def choose_layout(self, config, layout):
        config.cache_config.kv_cache_layout = layout

    def allocate(self, config, cache_config, kernel_block_tokens):
        layout = config.cache_config.get_resolved_kv_cache_layout()
        kernel = kernel_block_tokens and [kernel_block_tokens] * len(cache_config.kv_cache_groups)
        return worker_utils.allocate_kv_cache(cache_config, torch.device("cpu"), layout, kernel)


class Release30(Release29):
    def finish_forward(self, worker):
        worker.finish_forward()

    def transfer_results(self, worker, finished):
        return asdict(worker.get_transfer_results(finished))


class Release31(Release30):
    def mla_layer(self, page):
        return super().mla_layer(page | {"max_tp_shards": 1})


class Release32(Release31):
    def resolve_block_sizes(self, config, cache_config):
        sizes = super().resolve_block_sizes(config, cache_config)
        cache_config.hash_block_size = sizes[1]
        cache_config.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            cache_config, config, *sizes
        )
        return sizes


class Release33(Release32):
    def plan(self, config, layers_by_rank, memory):
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, layers_by_rank)
        by_rank = planning.get_kv_cache_configs(config, layers_by_rank, memory, groups)
        return kv_cache_utils.generate_scheduler_kv_cache_config(by_rank), by_rank

    def hasher(self, scheduler):
        tokens, ahead = scheduler.hash_block_size, scheduler.num_hash_lookahead_tokens
        return kv_cache_utils.get_request_block_hasher(tokens, sha256, ahead)

    def sleep(self, worker):
        worker.unregister_kv_caches()

    def wake_up(self, worker):
        worker.restore_kv_caches()


class Release34(Release33):
    cuts_hashes = True

    def resolve_lookahead(self, config):
        config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()

    def cut_hashes(self, request, config, cache_config):
        request.truncate_block_hashes(
            cache_config.hash_block_size, config.num_hash_lookahead_tokens
        )

    def may_skip_drafter(self, config):
        return False

    def request_order(self, names):
        return {"req_ids": names}


class Release35(Release34):
    """A layer is described by its spec and its manager together."""

    def register_specs(self, config):
        """There is no registry."""

    def choose_state_mode(self, config, is_recurrent):
        """Prefix caching decides it."""

    def recurrent_layer(self, config, state, has_checkpoints):
        return managers.MambaManager.layer_config(
            specs.MambaSpec(**state),
            enable_prefix_caching=config.cache_config.enable_prefix_caching,
            num_speculative_blocks=config.num_speculative_tokens,
            num_prefill_checkpoint_blocks=int(has_checkpoints),
            prefill_checkpoint_alignment=1 if has_checkpoints else None,
        )

    def draft_window_layer(self, config, page, window):
        return managers.DFlashSlidingWindowManager.layer_config(
            specs.AttentionSpec(**page),
            sliding_window=window,
            num_speculative_tokens=config.num_speculative_tokens,
            max_in_flight_steps=config.max_concurrent_batches,
            num_lookahead_tokens=config.num_lookahead_tokens,
        )

    def checkpoint(self, scheduler, output, name, group, start):
        manager = scheduler.kv_cache_manager.coordinator.single_type_managers[group]
        has_one = manager.prefix_caching and name in manager._checkpoints
        if has_one and name not in output.scheduled_spec_decode_tokens:
            tokens, column = manager._checkpoints[name][:2]
            return tokens, manager.req_to_blocks[name][column].block_id

    def attention_layer(self, name, page, window):
        manager = getattr(managers, f"{name}Manager")
        return manager.layer_config(specs.AttentionSpec(**page), **window)

    def mla_layer(self, page):
        return managers.FullAttentionManager.layer_config(super().mla_layer(page))

    def longest_request_blocks(self, config, group):
        return group.max_allocated_blocks_per_request(config)

    def share_layer(self, group, name, target):
        group.kv_cache_specs[name] = group.kv_cache_specs[target]


class Release36(Release35):
    def plan(self, config, layers_by_rank, memory):
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, layers_by_rank)
        return planning.plan_kv_cache(config, layers_by_rank, memory, groups)

    def checkpoint(self, scheduler, output, name, group, start):
        if found := (output.mamba_prefill_checkpoints or {}).get(group, {}).get(name):
            return start + found[0], found[1]


def _adapter_for(release):
    return globals().get(f"Release{release}") or _adapter_for(release - 1)


adapter = _adapter_for(RELEASE)()
