"""Every field of vLLM's configuration, in every supported release, by what it does to the KV.

A field that holds a section has a row of its own. One that is missing here joins the key if set.
"""

from collections.abc import Mapping
from typing import NamedTuple

NO_CAUSAL_KV = "the model has no causal KV cache"


class Section(NamedTuple):
    keyed: str = ""  # always in the key, so a change here orphans every stored object
    keyed_if_set: str = ""  # in the key unless it has its default; new parts of the key go here
    keyed_for_drafts: str = ""  # in the key of an engine whose drafter keeps KV
    keyed_for_adapters: str = ""  # in the key of a request with a LoRA adapter, if it is set
    by_content: Mapping[
        str, str
    ] = {}  # if it is set, files cannot tell the weights, for this reason
    uncached: Mapping[str, str] = {}  # if it is set, the engine runs uncached, for this reason
    examined: str = ""  # by code in identity.py or features.py
    derived: str = ""  # its effect is in the key, through other fields or the cache groups
    harmless: str = ""  # changes speed, rounding or what happens around the model


# vLLM's variables that are always in the key, and those that are unless they have this value.
VARIABLES = """VLLM_SSM_CONV_STATE_LAYOUT VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT VLLM_MLA_DISABLE
    VLLM_PP_LAYER_PARTITION VLLM_BATCH_INVARIANT"""
VARIABLES_IF_NOT = {
    "VLLM_FP8_MOE_REQUANT": "none",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": None,
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "",
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": "",
    "VLLM_VIDEO_LOADER_BACKEND": "opencv",  # a video is hashed before its frames are chosen
}
DRAFT_VARIABLES = "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"  # in the key of an engine whose drafter has KV

# By path from VllmConfig.
SECTIONS = {
    "": Section(
        keyed_for_drafts="num_hash_lookahead_tokens",
        by_content={
            "weight_transfer_config": "weight transfer can update its weights while it runs"
        },
        uncached={"diffusion_config": NO_CAUSAL_KV},
        examined="instance_id",
        derived="quant_config",
        harmless="optimization_level performance_mode shutdown_timeout",
    ),
    "model_config": Section(
        keyed="""dtype quantization quantization_config max_model_len disable_sliding_window
            model_impl model_class_overrides code_revision runner_type convert_type
            override_attention_dtype""",
        examined="""model model_weights revision seed hf_config hf_config_path generation_config
            override_generation_config""",
        derived="""runner convert hf_text_config hf_overrides config_format
            spec_target_max_model_len word_embeddings_untied_by_checkpoint is_submodel_config""",
        harmless="""tokenizer tokenizer_mode trust_remote_code allowed_local_media_path
            allowed_media_domains tokenizer_revision allow_deprecated_quantization enforce_eager
            enable_return_routed_experts max_logprobs logprobs_mode use_fp64_gumbel
            disable_cascade_attn skip_tokenizer_init enable_prompt_embeds served_model_name hf_token
            enable_sleep_mode sleep_mode_backend enable_cumem_allocator logits_processors
            io_processor_plugin renderer_num_workers return_sampling_mask enable_trace_replay
            enable_nccl_comm_suspend sleep_preserve_parameter_names sleep_mode_offload_cudagraph
            checkpoint_prepare_on_startup masked_token_ids""",
    ),
    "model_config.multimodal_config": Section(
        keyed="""mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method
            mm_hasher_algorithm mm_encoder_attn_dtype mm_device_do_normalize
            mm_encoder_fp8_scale_path""",
        uncached={"mm_encoder_only": NO_CAUSAL_KV},
        harmless="""language_model_only limit_per_prompt enable_mm_embeds mm_processor_cache_gb
            mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_encoder_tp_mode
            mm_encoder_attn_backend mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
            interleave_mm_strings skip_mm_profiling mm_tensor_ipc mm_ipc_gpu_memory_gb
            allow_missing_mm_embeddings mm_shm_cache_buffer_name
            mm_encoder_fp8_scale_save_every_wrap""",
    ),
    "cache_config": Section(
        keyed="""cache_dtype kv_cache_layout kv_cache_dtype_skip_layers sliding_window
            mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode use_replayssm
            use_kda_recoverssm replayssm_buffer_len kv_sharing_fast_prefill swa_bounded_replay
            prefix_caching_hash_algo""",
        keyed_if_set="sliding_window_cache_dtype",
        uncached={
            "calculate_kv_scales": "each engine takes its KV scales from its own first batch; "
            "remove --calculate-kv-scales"
        },
        derived="""block_size mamba_block_size hash_block_size prefix_match_unit
            effective_attention_block_size mamba_page_size_padded skip_page_size_padded
            is_attention_free""",
        harmless="""user_specified_block_size user_specified_mamba_block_size gpu_memory_utilization
            num_gpu_blocks_override enable_prefix_caching num_gpu_blocks num_cpu_blocks
            kv_cache_size_tokens kv_cache_max_concurrency kv_cache_memory_bytes kv_offloading_size
            kv_offloading_backend _block_size_resolved prefix_cache_retention_interval
            enable_mamba_fine_grained_prefix_cache enable_mamba_shared_prefix_checkpoint
            cache_hit_alignment_tokens simple_cpu_offload_num_blocks enable_extensible_kv_cache
            _extensible_kv_cache_resolved""",
    ),
    "load_config": Section(
        keyed="load_format ignore_patterns model_loader_extra_config",
        harmless="""download_dir safetensors_load_strategy safetensors_prefetch_num_threads
            safetensors_prefetch_block_size device use_tqdm_on_load pt_load_map_location
            shuffle_safetensors_files release_weight_page_cache""",
    ),
    "parallel_config": Section(
        keyed="""tensor_parallel_size pipeline_parallel_size decode_context_parallel_size
            prefill_context_parallel_size cp_kv_cache_interleave_size worker_cls""",
        keyed_for_drafts="sd_worker_cls",
        by_content={
            "worker_extension_cls": "a worker extension can update its weights while it runs"
        },
        examined="distributed_executor_backend enable_elastic_ep",
        derived="world_size dcp_kv_cache_interleave_size",
        harmless="""data_parallel_size data_parallel_size_local data_parallel_rank
            data_parallel_rank_local data_parallel_master_ip data_parallel_rpc_port
            data_parallel_master_port data_parallel_backend data_parallel_external_lb
            data_parallel_hybrid_lb is_moe_model enable_expert_parallel enable_ep_weight_filter
            enable_eplb expert_placement_strategy all2all_backend max_parallel_loading_workers
            disable_custom_all_reduce enable_dbo ubatch_size dbo_decode_token_threshold
            dbo_prefill_token_threshold disable_nccl_for_dp_synchronization ray_workers_use_nsight
            ray_runtime_env placement_group master_addr master_port node_rank nnodes numa_bind
            numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids distributed_timeout_seconds
            cpu_distributed_timeout_seconds rank _data_parallel_master_port_list _coord_store_port
            dcp_comm_backend data_parallel_index _api_process_count _api_process_rank
            enable_fault_tolerance enable_batch_sharded_sampling dcp_q_replicate dp_sync_interval
            elastic_ep_max_dp_size _allow_auto_resolve_cp_interleave_size enable_hc_sp
            enable_shm_tensor_arena mori_ep_v2 _numa_bind_auto
            data_parallel_coordinator_startup_timeout_seconds _all2all_backend_auto_one_sided
            dbo_schedule all2all_timeout_seconds""",
    ),
    "attention_config": Section(
        keyed="backend backend_per_kind indexer_kv_dtype use_non_causal",
        keyed_if_set="use_fp4_indexer_cache flashinfer_paged_backend",
        uncached={
            "hisparse_config": "a connector cannot restore the KV that HiSparse keeps on the host; "
            "remove hisparse_config"
        },
        harmless="""flash_attn_version use_prefill_decode_attention
            flash_attn_max_num_splits_for_cuda_graph tq_max_kv_splits_for_cuda_graph
            use_trtllm_attention disable_flashinfer_q_quantization mla_prefill_backend
            use_prefill_query_quantization sparse_mla_force_mqa flex_attn_block_m flex_attn_block_n
            flex_attn_q_block_size flex_attn_kv_block_size minimax_m3_msa_decode_backend
            indexer_sparse_logits tokenspeed_mla_min_split_kv sparse_mla_prefill_workspace_factor
            trtllm_ragged_backend indexer_tp_shard_min_rows minimax_m3_indexer_cp indexer_decode_cp
            indexer_logits_dtype sparse_mla_shard_q sparse_mla_shard_q_min_tokens
            sparse_mla_shard_q_mode""",
    ),
    "speculative_config": Section(
        keyed="method",
        keyed_for_drafts="""num_speculative_tokens draft_tensor_parallel_size
            draft_decode_context_parallel_size attention_backend kv_cache_dtype parallel_drafting
            disable_padded_drafter_batch use_heterogeneous_vocab index_share_for_mtp_iteration
            disable_eagle_block_drop disable_lookahead_block_hashes speculator_options""",
        examined="draft_model_config draft_load_config",
        derived="""model subfolder revision code_revision quantization max_model_len custom_method
            tensor_parallel_size draft_parallel_config target_model_config
            target_parallel_config""",
        harmless="""enforce_eager moe_backend use_local_argmax_reduction prompt_lookup_max
            prompt_lookup_min num_speculative_tokens_per_batch_size suffix_decoding_max_tree_depth
            suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
            suffix_decoding_min_token_prob rejection_sample_method synthetic_acceptance_rates
            synthetic_acceptance_length draft_sample_method enable_adaptive_verification
            dspark_draft_topk draft_lm_head_quantization xpress_topc fly_window_size
            fly_entropy_threshold fly_entropy_top_k suffix_decoding_corpus_tokens draft_enable_eplb
            resolved_draft_num_redundant_experts prefill_context_kv_only draft_temperature_scale
            prefill_skip_draft_verification""",
    ),
    "lora_config": Section(
        keyed="lora_dtype target_modules enable_tower_connector_lora enable_embedding_modules",
        keyed_for_adapters="enable_mixed_moe_lora_format enable_moe_shared_loras",
        harmless="""max_lora_rank max_loras fully_sharded_loras max_cpu_loras default_mm_loras
            specialize_active_lora max_lora_cls_labels max_expert_lora_rank split_k_reduction""",
    ),
    # A plain mapping. These are the entries by which vLLM's own models choose kernels.
    "additional_config": Section(
        harmless="""gdn_prefill_backend kda_prefill_backend kda_prefill_checkpoint kda_prefill_conv
            kda_decode_backend kda_spec_decode_backend decode_backend dspark_fused_markov
            minimax_m3_monokernel mla_attention policy ulysses_prefill""",
    ),
    "model_config.pooler_config": Section(
        harmless="""task pooling_type seq_pooling_type tok_pooling_type use_activation dimensions
            enable_chunked_processing max_embed_len logit_mean logit_sigma step_tag_id
            returned_token_ids enable_flash_late_interaction""",
    ),
    "parallel_config.eplb_config": Section(
        harmless="""window_size step_interval num_redundant_experts log_balancedness
            log_balancedness_interval use_async policy communicator enable_migration_batching
            draft_num_redundant_experts initial_placement rebalance""",
    ),
    "parallel_config.fault_tolerance_config": Section(
        harmless="engine_recovery_timeout_sec request_failure_policy",
    ),
    "scheduler_config": Section(
        derived="disable_hybrid_kv_cache_manager",
        harmless="""runner_type max_num_batched_tokens max_num_scheduled_tokens max_num_seqs
            max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold
            enable_chunked_prefill is_multimodal_model max_num_encoder_input_tokens
            encoder_cache_size policy disable_chunked_mm_input scheduler_cls
            scheduler_reserve_full_isl watermark prefill_schedule_interval async_scheduling
            stream_interval max_num_queued_reqs max_num_queued_tokens max_num_active_seqs
            long_prefill_token_threshold_adaptive max_num_inflight_kv_loads
            cache_aware_admission_window cache_aware_admission_threshold max_async_kv_loads_per_step
            pp_microbatch_min_tokens async_scheduling_depth enable_prefill_hold
            prefill_hold_ttft_weight prefill_hold_max_wait""",
    ),
    "device_config": Section(
        derived="device device_type",
    ),
    "mamba_config": Section(
        harmless="""backend enable_stochastic_rounding stochastic_rounding_philox_rounds
            ssu_algorithm prefill_backend""",
    ),
    "kernel_config": Section(
        harmless="""enable_flashinfer_autotune enable_cutedsl_warmup enable_bf16x3_router_gemm
            moe_backend linear_backend enable_jit_warmup sparse_indexer_topk_backend
            linear_backend_per_quant enable_rocm_segmented_attn_autotune monokernel
            enable_rocm_aiter_gemm_warmup rdna_hybrid_w4a16_prefill_dequant
            enable_flashinfer_mm_encoder_autotune step5_attention_backend
            flashinfer_sparse_mla_kernel b12x_moe_uncompressed_scales deepep_v2_do_expand
            deepep_v2_do_cpu_sync""",
    ),
    "kernel_config.amd_kernels": Section(
        harmless="enabled serving_transient_gib disabled_routes indexer_max_ctx prefill_warmup",
    ),
    "kernel_config.ir_op_priority": Section(
        harmless="""rms_norm fused_add_rms_norm gelu_and_mul_sparse rotary_embedding
            rotary_embedding_query_only""",
    ),
    "compilation_config": Section(
        harmless="""mode debug_dump_path cache_dir compile_cache_save_format backend custom_ops
            ir_enable_torch_wrap splitting_ops compile_mm_encoder cudagraph_mm_encoder
            encoder_cudagraph_token_budgets encoder_cudagraph_max_vision_items_per_batch
            encoder_cudagraph_max_frames_per_batch compile_sizes compile_ranges_endpoints
            inductor_compile_config inductor_passes cudagraph_mode cudagraph_num_of_warmups
            cudagraph_capture_sizes cudagraph_copy_inputs cudagraph_specialize_lora
            use_inductor_graph_partition max_cudagraph_capture_size local_cache_dir
            fast_moe_cold_start enabled_custom_ops disabled_custom_ops traced_files compilation_time
            encoder_compilation_time static_forward_context static_all_moe_layers
            cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes
            decoder_replay_trim_threshold encoder_cudagraph_max_token_budget use_breakable_cudagraph
            prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
            decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests
            max_decode_cudagraph_capture_tokens""",
    ),
    "compilation_config.pass_config": Section(
        harmless="""fuse_norm_quant fuse_act_quant fuse_attn_quant eliminate_noops enable_sp
            fuse_gemm_comms fuse_allreduce_rms enable_qk_norm_rope_fusion fuse_rope_kvcache_cat_mla
            fuse_act_padding fuse_mla_dual_rms_norm fuse_rope_kvcache fuse_qk_norm_rope_kvcache
            rope_kvcache_fusion_max_token_num fi_allreduce_fusion_max_size_mb sp_min_token_num""",
    ),
    "compilation_config.dynamic_shapes_config": Section(
        harmless="type evaluate_guards assume_32_bit_indexing",
    ),
    "offload_config": Section(harmless="offload_backend"),
    "offload_config.uva": Section(harmless="cpu_offload_gb cpu_offload_params"),
    "offload_config.prefetch": Section(
        harmless="offload_group_size offload_num_in_group offload_prefetch_step offload_params",
    ),
    "engram_config": Section(
        harmless="""cpu_offload embedding_across_dp dp_shared_memory use_thp disk_offload
            peer_group_size peer_group_transport peer_group_fetch peer_group_rdma_inflight
            peer_group_thp_dir peer_group_store""",
    ),
    "aux_output_config": Section(
        harmless="""enable_return_routed_experts max_bytes compact_layers object_key_prefix
            object_store object_store_extra_config""",
    ),
    # An engine that takes its weights from peers has a loader for which they go by content.
    "model_share_config": Section(
        harmless="peers ranks_per_node export port token_file token fallback",
    ),
    "structured_outputs_config": Section(
        harmless="""backend disable_any_whitespace disable_additional_properties reasoning_parser
            reasoning_parser_plugin enable_in_reasoning""",
    ),
    "reasoning_config": Section(
        harmless="""reasoning_parser reasoning_start_str reasoning_end_str
            _reasoning_start_token_ids _reasoning_end_token_ids _enabled
            _natural_reasoning_end_token_ids""",
    ),
    "watermark_config": Section(
        harmless="""key algorithm alpha context_width deduplicate_contexts
            deduplicate_contexts_max_history prf allow_target_only_watermarking enforce key_file""",
    ),
    "kv_transfer_config": Section(
        harmless="""kv_connector engine_id kv_buffer_device kv_buffer_size kv_role kv_rank
            kv_parallel_size kv_ip kv_port kv_connector_extra_config kv_connector_module_path
            enable_permute_local_kv kv_load_failure_policy enable_kv_checksum""",
    ),
    "kv_events_config": Section(
        harmless="""enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm
            max_queue_size topic _frontend_endpoint""",
    ),
    "ec_transfer_config": Section(
        harmless="""ec_connector engine_id ec_buffer_device ec_buffer_size ec_role ec_rank
            ec_parallel_size ec_ip ec_port ec_connector_extra_config ec_connector_module_path
            mm_encoder_output_widths""",
    ),
    "ec_manager_config": Section(harmless="encoder_cache_manager_cls manager_config"),
    "ec_events_config": Section(
        harmless="""enable_ec_cache_events endpoint publisher replay_endpoint buffer_steps hwm
            max_queue_size topic""",
    ),
    "observability_config": Section(
        harmless="""show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces
            kv_cache_metrics kv_cache_metrics_sample cudagraph_metrics enable_layerwise_nvtx_tracing
            enable_mfu_metrics enable_mm_processor_stats enable_logging_iteration_details
            jit_monitor_mode jit_monitor_verbose per_request_spec_decode_metrics
            custom_histogram_buckets""",
    ),
    "profiler_config": Section(
        harmless="""profiler torch_profiler_dir torch_profiler_with_stack torch_profiler_with_flops
            torch_profiler_use_gzip torch_profiler_dump_cuda_time_total torch_profiler_record_shapes
            torch_profiler_with_memory capture_torch_profiler detailed_trace_annotation
            ignore_frontend delay_iterations max_iterations warmup_iterations active_iterations
            wait_iterations proton_profiler_dir proton_context proton_data proton_backend
            proton_mode proton_hook proton_output_format proton_graph_attribution
            torch_profiler_activities""",
    ),
    "logging_config": Section(
        harmless="log_level configure_logging pylogging_config_file formatter",
    ),
    "watchdog_config": Section(harmless="timeout check_interval dump_dir"),
}
