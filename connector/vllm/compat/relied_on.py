"""The functions of vLLM's whose meaning kvshm relies on, and what it takes each of them to do.

No check at start can see a change of meaning. So scripts/new_vllm.py names those whose code a new
release has changed, for someone to read. The paths are those of the newest tested release.
"""

RELIED_ON = {
    "v1/core/kv_cache_utils.py": {
        "hash_block_tokens": "A block's hash covers its parent's, its tokens and its extra keys.",
        "generate_block_hash_extra_keys": "Salt, adapter, media and embeddings enter the hash.",
        "get_request_block_hasher": "Hashes cover whole blocks, and the drafter's lookahead.",
        "init_none_hash": "The first block's parent is the same in every process.",
    },
    "v1/core/block_pool.py": {
        "BlockPool.get_new_blocks": "Every block that changes hands passes here, for its stamp.",
        "BlockPool.touch": "A block with a reference is not reused.",
        "BlockPool.free_blocks": "A block is free once its last reference has gone.",
        "BlockPool.reset_prefix_cache": "It succeeds only if every block is free.",
    },
    "v1/core/kv_cache_manager.py": {
        "KVCacheManager.allocate_slots": "A load's blocks get no hashes until it has ended.",
    },
    "v1/core/single_type_kv_cache_manager.py": {
        "SingleTypeKVCacheManager.allocate_external_computed_blocks": (
            "A load gets a block for all that a hit needs, and is not raced by zeroing."
        ),
        "SlidingWindowManager.get_num_skipped_tokens": "It says how far back a hit needs a window.",
        "DFlashSlidingWindowManager._num_unbacked_leading_blocks": (
            "A longer `tail_tokens` gives the drafter's window more blocks."
        ),
        "MambaManager.cache_blocks": "A state that is handed off is final by the end of that step.",
    },
    "v1/core/sched/scheduler.py": {
        "Scheduler.schedule": "It asks about a request only while that has no KV, then allocates.",
        "Scheduler._mamba_block_aligned_split": "A step ends at `shared_prefix_boundary`.",
        "Scheduler._update_waiting_for_remote_kv": "After a failed load a request starts afresh.",
        "Scheduler._update_from_kv_xfer_finished": "An aborted load keeps its blocks to its end.",
        "Scheduler._update_request_as_session": "A stream rewrites its prompt from its last input.",
        "Scheduler.reset_prefix_cache": "It tells the connector only if `reset_connector` is set.",
    },
    "v1/worker/gpu/model_runner.py": {
        "GPUModelRunner.execute_model": "Zeroing is queued before the step's metadata is bound.",
        "GPUModelRunner.sample_tokens": "Stores start after the drafter and the copy of states.",
    },
    "v1/worker/gpu/kv_connector.py": {
        "ActiveKVConnector.pre_forward": "It binds the metadata before the forward pass.",
        "ActiveKVConnector.post_forward": "It reports a load's failure together with its end.",
    },
    "v1/worker/mamba_utils.py": {
        "preprocess_mamba_align_fused_kernel": "tests/simulation/recurrent.py follows it.",
        "postprocess_mamba_fused_kernel": "tests/simulation/recurrent.py follows it.",
    },
    "v1/worker/gpu_worker.py": {
        "Worker.sleep": "It tells the connector before it releases the KV's memory.",
        "Worker.wake_up": "It tells the connector once that memory is back.",
    },
    "renderers/base.py": {
        "BaseRenderer._process_mm_uuids": "Every id that a client gives its media passes here.",
    },
}
