"""What kvshm reads or wraps of vLLM, as Protocols.

The connector's signatures use these types, so mypy refuses a name that is not declared here. As an
engine starts, `check` looks for each name in the installed vLLM, and the engine runs uncached if
one is missing. `Since` marks those that an older release may lack, which only probes.py may read.

Three tables hold the rest, and each has a rule for what it does not know: keys/field_table.py,
keys/request_fields.py and weights/calls.py. What only older releases have is in probes.py alone.
A model's layers and its loaders are left out, since the scheduler's process must not import them.
This module does not import vLLM, so that one which only names its types works without it.
"""

import enum
import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Protocol

from kvshm.connector.vllm.compat import releases
from kvshm.connector.vllm.compat.declaring import DECLARATIONS, Since, declares
from kvshm.shm_layout.errors import Error

MaybeNone = Any  # in a union, for what callers have ruled out as None where mypy cannot see it


def missing(version: str) -> list[str]:
    """A version that is below the oldest, as a source build's is, is asked only for the oldest."""
    minor = max(releases.OLDEST, min(releases.number(version), releases.NEWEST))[1]
    return [name for declaration in DECLARATIONS for name in declaration.missing(minor)]


@functools.cache
def check(version: str) -> None:
    if names := missing(version):
        raise Error(
            f"vLLM {version} lacks {', '.join(names)}; upgrade kvshm, or install a "
            "release of vLLM that it has been tested on"
        )


# Configuration


@declares("config:ModelConfig")
class ModelConfig(Protocol):
    served_model_name: str | list[str] | None
    model: str
    model_weights: str
    revision: str | None
    seed: int
    trust_remote_code: bool
    dtype: Any
    max_model_len: int
    original_max_model_len: int | None
    hf_config: Any  # a configuration of transformers'
    hf_text_config: Any
    hf_config_path: str | None
    generation_config: str
    override_generation_config: dict[str, Any]
    multimodal_config: "MultiModalConfig | None"
    pooler_config: object
    enable_prompt_embeds: bool
    is_diffusion: bool
    is_hybrid: bool
    is_moe: bool
    is_prefix_caching_supported: bool
    use_mla: bool
    uses_mrope: bool

    def get_and_verify_max_len(self, max_model_len: int) -> int: ...
    def get_head_size(self) -> int: ...
    def get_sliding_window(self) -> int | None: ...
    def get_total_num_kv_heads(self) -> int: ...
    def try_get_generation_config(self) -> dict[str, Any]: ...


@declares("config:MultiModalConfig")
class MultiModalConfig(Protocol):
    mm_processor_cache_gb: float


@declares("config:CacheConfig")
class CacheConfig(Protocol):
    block_size: int
    enable_prefix_caching: bool
    prefix_caching_hash_algo: str
    kv_cache_dtype_skip_layers: list[str]
    kv_offloading_size: float | None


@declares("config:ParallelConfig")
class ParallelConfig(Protocol):
    rank: int
    world_size: int
    local_world_size: int
    node_rank: int
    nnodes: int
    nnodes_within_dp: int
    data_parallel_size: int
    tensor_parallel_size: int
    pipeline_parallel_size: int
    decode_context_parallel_size: int
    prefill_context_parallel_size: int
    distributed_executor_backend: object
    enable_elastic_ep: bool
    enable_eplb: bool
    worker_cls: str
    worker_extension_cls: str


@declares("config:SchedulerConfig")
class SchedulerConfig(Protocol):
    max_num_batched_tokens: int
    max_num_inflight_kv_loads: Annotated[int | None, Since(34)]


@declares("config.offload:PrefetchOffloadConfig")
class PrefetchConfig(Protocol):
    offload_group_size: int


@declares("config.offload:OffloadConfig")
class OffloadConfig(Protocol):
    prefetch: PrefetchConfig


@declares("config:LoadConfig")
class LoadConfig(Protocol):
    load_format: str


@declares("config:AttentionConfig")
class AttentionConfig(Protocol):
    use_non_causal: bool


@declares("config:CompilationConfig")
class CompilationConfig(Protocol):
    static_forward_context: dict[str, Any]  # the model's layers


@declares("config:KVTransferConfig")
class KVTransferConfig(Protocol):
    kv_connector: str | None
    kv_connector_module_path: str | None
    kv_connector_extra_config: dict[str, Any]
    kv_load_failure_policy: str
    kv_role: str
    engine_id: str | None


@declares("config:KVEventsConfig")
class KVEventsConfig(Protocol):
    enable_kv_cache_events: bool


@declares("v1.worker.gpu.spec_decode.speculator_config:SpeculatorConfig", since=35)
class SpeculatorConfig(Protocol):
    draft_kv_depends_on_lookahead: bool


@declares("config:SpeculativeConfig")
class SpeculativeConfig(Protocol):
    method: str
    num_speculative_tokens: int
    attention_backend: object
    draft_model_config: ModelConfig
    draft_parallel_config: ParallelConfig
    draft_load_config: LoadConfig | None
    speculator_config: Annotated[SpeculatorConfig, Since(34)]
    custom_method: Annotated[str | None, Since(35)]


@declares("config:VllmConfig")
class Config(Protocol):
    model_config: ModelConfig
    cache_config: CacheConfig
    parallel_config: ParallelConfig
    scheduler_config: SchedulerConfig
    load_config: LoadConfig
    attention_config: AttentionConfig
    compilation_config: CompilationConfig
    kv_transfer_config: KVTransferConfig
    kv_events_config: KVEventsConfig | None
    speculative_config: SpeculativeConfig | MaybeNone
    offload_config: OffloadConfig
    lora_config: object
    ec_transfer_config: object
    instance_id: str
    max_concurrent_batches: int
    aux_output_config: Annotated[object, Since(31)]
    num_hash_lookahead_tokens: Annotated[int, Since(33)]


# Requests


@declares("lora.request:LoRARequest")
class LoRARequest(Protocol):
    lora_name: str
    lora_int_id: int
    lora_path: str
    adapter_id: int
    name: str
    load_inplace: bool
    is_3d_lora_weight: bool


@declares("multimodal.inputs:PlaceholderRange")
class MediaPosition(Protocol):
    offset: int


@declares("multimodal.inputs:MultiModalFeatureSpec")
class Media(Protocol):
    identifier: str
    mm_hash: str | None
    mm_position: MediaPosition


@declares("v1.request:RequestStatus")
class RequestStatus(Protocol):
    WAITING: object
    WAITING_FOR_REMOTE_KVS: object


@declares("v1.request:Request")
class Request(Protocol):
    request_id: str
    status: enum.Enum
    priority: int
    arrival_time: float
    prompt_is_token_ids: list[bool] | None
    all_token_ids: Sequence[int]
    block_hashes: list[bytes]
    num_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    lora_request: LoRARequest | None
    mm_features: list[Media]
    kv_transfer_params: dict[str, Any] | None
    resumable: bool
    num_stale_output_tokens: Annotated[int, Since(27)]
    shared_prefix_boundary: Annotated[int, Since(30)]
    session_id: Annotated[str | None, Since(30)]
    kv_hints: Annotated[object, Since(32)]
    skip_reading_external_kv: Annotated[bool, Since(34)]

    def is_finished(self) -> bool: ...


class Prompt(Protocol):
    """As much of a `Request` as a store needs."""

    block_hashes: list[bytes]
    num_prompt_tokens: int


# Cache groups


@declares("v1.kv_cache_interface:KVCacheGroup", since=35)
class KVCacheGroup(Protocol):
    kv_cache_specs: dict[str, Any]
    host_resident: bool
    prefix_cacheable: bool
    prefix_replay_tokens: int

    def max_allocated_blocks_per_request(self, config: Config) -> int: ...


@declares("v1.kv_cache_interface:AttentionSpec")
class AttentionSpec(Protocol):
    num_kv_heads: int
    num_states: Annotated[int, Since(29)]
    has_layer_views: Annotated[bool, Since(30)]


@declares("v1.kv_cache_interface:KVCacheConfig")
class KVCacheConfig(Protocol):
    num_blocks: int
    kv_cache_groups: list[KVCacheGroup]
    has_mamba_layers: bool
    prefix_cacheable_group_ids: Annotated[Sequence[int], Since(30)]
    kv_tp_replicas: Annotated[int, Since(31)]


# Blocks


@declares("v1.core.kv_cache_utils:KVCacheBlock")
class Block(Protocol):
    block_id: int
    block_hash: bytes | None
    ref_cnt: int
    is_null: bool
    next_free_block: "Block | MaybeNone"


BlockTables = Sequence[Sequence[Block]]  # a request's, by group


@declares("v1.core.kv_cache_utils:FreeKVCacheBlockQueue")
class FreeQueue(Protocol):
    fake_free_list_head: Block

    def remove(self, block: Block) -> None: ...
    def prepend_n(self, blocks: list[Block]) -> None: ...


@declares("v1.core.block_pool:BlockPool")
class BlockPool(Protocol):
    blocks: list[Block]
    null_block: Block
    num_gpu_blocks: int
    hash_block_size: int
    free_block_queue: FreeQueue
    num_hash_lookahead_tokens: Annotated[int, Since(33)]
    get_lookahead_token_ids: Annotated[Callable[[Request, int], object], Since(34)]
    get_new_blocks: Callable[..., list[Block]]  # wrapped, on the one pool

    def get_cached_block(self, block_hash: bytes, group_ids: list[int]) -> list[Block] | None: ...
    def touch(self, blocks: Sequence[Block]) -> None: ...
    def free_blocks(self, blocks: Iterable[Block]) -> None: ...


@declares("v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager")
class GroupManager(Protocol):
    block_size: int

    def get_num_skipped_tokens(self, num_computed_tokens: int) -> int: ...


@declares("v1.core.single_type_kv_cache_manager:MambaManager")
class MambaManager(GroupManager, Protocol):
    num_speculative_blocks: int
    prefix_caching: Annotated[bool, Since(35)]


@declares("v1.core.single_type_kv_cache_manager:DFlashSlidingWindowManager", since=35)
class DraftWindowManager(GroupManager, Protocol):
    tail_tokens: int


@declares("v1.core.kv_cache_coordinator:KVCacheCoordinator")
class Coordinator(Protocol):
    single_type_managers: Sequence[Any]  # for each group, one of the kinds above

    def get_blocks(self, request_id: str) -> Sequence[list[Block]]: ...


@declares("v1.core.kv_cache_manager:KVCacheBlocks")
class KVCacheBlocks(Protocol):
    blocks: BlockTables


@declares("v1.core.kv_cache_manager:KVCacheManager")
class KVCacheManager(Protocol):
    enable_caching: bool
    block_pool: BlockPool
    coordinator: Coordinator
    kv_cache_event_metadata: Sequence[tuple[str, int | None]]
    allocate_slots: Callable[..., KVCacheBlocks | None]  # wrapped, on the one manager

    def get_block_ids(self, request_id: str) -> Sequence[list[int]]: ...
    def free(self, request: Request) -> None: ...


@declares("v1.core.kv_cache_utils")
class Hashing(Protocol):
    DEFAULT_NONE_HASH_SEED: Annotated[object, Since(29)]

    def get_block_hash(self, with_group_id: bytes) -> bytes: ...
    def maybe_convert_block_hash(self, block_hash: bytes) -> object: ...
    def generate_block_hash_extra_keys(self, request: Request, *span: int) -> object: ...


# Steps


@declares("v1.core.sched.output:CachedRequestData")
class CachedRequests(Protocol):
    req_ids: list[str]
    new_block_ids: list[object]


@declares("v1.core.sched.output:KVConnectorBlockState", since=29)
class HandOffs(Protocol):
    boundary_state_offloads: dict[str, list[tuple[int, int, int]]]


@declares("v1.core.kv_cache_utils:KVCacheBlockCopy", since=29)
class BlockCopy(Protocol):
    src_block_id: int
    dst_block_id: int


@declares("v1.core.sched.output:SchedulerOutput")
class SchedulerOutput(Protocol):
    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    scheduled_cached_reqs: CachedRequests
    kv_connector_block_state: Annotated[HandOffs | None, Since(29)]
    kv_cache_block_copies: Annotated[list[BlockCopy] | None, Since(29)]
    mamba_prefill_checkpoints: Annotated[dict[int, dict[str, tuple[int, int]]] | None, Since(36)]


@declares("v1.outputs:KVConnectorOutput")
class ConnectorOutput(Protocol):
    finished_recving: set[str] | None
    kv_connector_worker_meta: object


@declares("distributed.kv_transfer.kv_connector.v1.base:KVConnectorTransferResults", since=30)
class TransferResults(Protocol):
    finished_recving: set[str]
    failed_recving: set[str]


# The engine. A method that is declared as an `object` is one that kvshm wraps.


@declares("v1.core.encoder_cache_manager:EncoderCacheManager")
class EncoderCache(Protocol):
    cached: dict[str, object]


@declares("v1.core.sched.scheduler:Scheduler")
class Scheduler(Protocol):
    connector: object
    kv_cache_manager: KVCacheManager
    encoder_cache_manager: EncoderCache
    scheduler_config: SchedulerConfig
    policy: enum.Enum
    running: list[Request]
    max_num_running_reqs: int
    max_num_active_reqs: Annotated[int, Since(31)]
    num_waiting_for_streaming_input: int
    recompute_kv_load_failures: bool
    failed_recving_kv_req_ids: set[str]
    defer_block_free: bool
    deferred_frees: deque[tuple[int, list[Block]]]
    _inflight_prefills: set[Request]
    _inflight_prefill_reserved_blocks: Callable[[], int]
    get_kv_connector: object
    add_request: object


@declares("v1.executor.abstract:Executor")
class Executor(Protocol):
    init_kv_output_aggregator: object

    def collective_rpc(self, method: object) -> list[Any]: ...


@declares("v1.engine.core:EngineCore")
class EngineCore(Protocol):
    scheduler: Scheduler
    model_executor: Executor
    reset_prefix_cache: object


@declares("v1.worker.worker_base:WorkerWrapperBase")
class WorkerWrapper(Protocol):
    vllm_config: Config
    init_device: object


@declares("v1.worker.worker_base:WorkerBase")
class WorkerBase(Protocol):
    vllm_config: Config
    device: Any  # torch's

    def get_model(self) -> Any: ...
    def list_loras(self) -> set[int]: ...


class Worker(WorkerBase, Protocol):
    """What each device's worker adds. It is not checked, as that would import the model runner."""

    def get_draft_model(self) -> Any: ...


@declares("engine.arg_utils:EngineArgs")
class EngineArgs(Protocol):
    create_engine_config: object


@declares("renderers.base:BaseRenderer")
class Renderer(Protocol):
    config: Config
    _process_mm_uuids: object


@declares("distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector")
class MultiConnector(Protocol):
    _connectors: list[object]
    _get_connector_classes_and_configs: object
