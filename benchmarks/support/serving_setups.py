"""What the benchmark of serving runs: its sizes on a GPU and on a CPU, and each cache's engine."""

import json
from dataclasses import dataclass, replace

from benchmarks.support.servers import GIB, LMCACHE_PYTHON, KVShmServer, LMCacheServer
from kvshm._bench.figures import cores

PLAIN, KVSHM, MAPPED, LMCACHE = "no cache", "kvshm", "kvshm on mapped", "LMCache"
OFFLOADER, SIMPLE_OFFLOADER = "vLLM's offloader", "vLLM's simple offloader"
CHUNK_TOKENS = 256
TAIL_TOKENS = 15  # past a chunk's edge, and under a block, so that every cache hits the same length


@dataclass(frozen=True)
class Scale:
    """The model and the amount of work. Every model is a Llama with dummy weights."""

    name: str
    on_gpu: bool
    model: dict
    item_bytes: int
    flags: tuple
    env: dict
    groups: tuple  # of engines that run side by side, and so can take turns
    cache_gib: int
    edge_lengths: tuple  # of hits
    length_between_edges: int  # of a prompt
    streams: int
    arrivals: int  # in one turn beside the streams
    burst_requests: int
    burst_prefix_tokens: int
    batch_requests: int
    output_tokens: int
    rounds: int
    rounds_without_hits: int

    @property
    def prompt_lengths(self):
        on_edges = [length + TAIL_TOKENS for length in self.edge_lengths]
        return sorted([*on_edges, self.length_between_edges])

    @property
    def token_bytes(self):
        model = self.model
        head_bytes = model["hidden_size"] // model["num_attention_heads"] * self.item_bytes
        return model["num_hidden_layers"] * 2 * model["num_key_value_heads"] * head_bytes

    def quick(self):
        return replace(
            self,
            name=f"{self.name}; quick, so a check and no result",
            edge_lengths=self.edge_lengths[:1],
            arrivals=1,
            rounds=1,
            rounds_without_hits=1,
        )

    def write_model(self, folder):
        kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        (folder / "config.json").write_text(json.dumps(kind | self.model))


ON_GPU = Scale(
    name="Llama-3.1-8B's geometry",
    on_gpu=True,
    model={
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 33024,
    },
    item_bytes=2,
    flags=("--dtype", "bfloat16"),
    env={},
    # With vLLM's default memory settings, an engine takes the whole card.
    groups=((PLAIN,), (KVSHM,), (MAPPED,), (OFFLOADER,), (SIMPLE_OFFLOADER,), (LMCACHE,)),
    cache_gib=32,
    edge_lengths=(512, 8192, 32768),
    length_between_edges=2248,
    streams=32,
    arrivals=4,
    burst_requests=32,
    burst_prefix_tokens=8192,
    batch_requests=160,
    output_tokens=32,
    rounds=8,
    rounds_without_hits=8,
)
ON_CPU = Scale(
    name="scaled down for a CPU: a model of 3 layers, short prompts and few requests",
    on_gpu=False,
    model={
        "num_hidden_layers": 3,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "vocab_size": 1024,
        "max_position_embeddings": 2048,
    },
    item_bytes=4,
    flags=(
        *("--dtype", "float32", "--enforce-eager"),
        *("--kv-cache-memory-bytes", GIB // 4, "--gpu-memory-utilization", 0.05),
    ),
    env={
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker then runs in the scheduler's process
        "TORCH_COMPILE_DISABLE": "1",
        # Left alone, vLLM gives up one more core whenever there is a connector. One is left for
        # its API server, the clients and the cache.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(max(1, cores() - 1)),
    },
    # LMCache needs a worker process, which spins after its last step and would slow another's turn.
    groups=((PLAIN, KVSHM), (LMCACHE,)),
    cache_gib=1,
    edge_lengths=(512, 1536),
    length_between_edges=968,
    streams=8,
    arrivals=3,
    burst_requests=8,
    burst_prefix_tokens=1024,
    batch_requests=2,
    output_tokens=8,
    rounds=6,
    rounds_without_hits=32,
)


def start_engine(stack, name, scale, model):
    """Start the engine with this cache, and the cache's server. It is not ready yet."""
    from benchmarks.support.vllm_serve import VllmServe  # its client's package comes with vLLM

    flags = ["--load-format", "dummy", "--enable-prefix-caching", *scale.flags]
    env, process = scale.env | {"KVSHM_REPLACE_LMCACHE": "0"}, {}
    if name in (KVSHM, MAPPED):
        server = stack.enter_context(KVShmServer(scale.cache_gib * GIB, CHUNK_TOKENS))
        server.wait_for_pool()
        transport = "mapped" if name == MAPPED else "auto"
        extra = {"kvshm.server_urls": server.url, "kvshm.transport": transport}
        flags += _connector("KVShmConnector", extra)
    elif name in (OFFLOADER, SIMPLE_OFFLOADER):
        flags += "--kv-offloading-backend", "native", "--kv-offloading-size", scale.cache_gib
        env["VLLM_USE_SIMPLE_KV_OFFLOAD"] = str(int(name == SIMPLE_OFFLOADER))
    elif name == LMCACHE:
        server = stack.enter_context(LMCacheServer(scale.cache_gib * GIB))
        extra = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": server.port}
        if not scale.on_gpu:
            extra["lmcache.mp.mp_transfer_mode"] = "engine_driven"
            flags += "--distributed-executor-backend", "mp"
        flags += _connector("LMCacheMPConnector", extra)
        process["python"] = LMCACHE_PYTHON
    return stack.enter_context(VllmServe(model, flags, env, **process))


def _connector(name, extra):
    config = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return "--kv-transfer-config", json.dumps(config)
