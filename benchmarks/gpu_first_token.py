"""Real vLLM on a GPU: time to first token on a hit, on each route and on vLLM's own offloader.

Before each turn vLLM's prefix cache is emptied, so the hit must come from the host. The engines
share the GPU, which needs room for five copies of the model and 2 GiB of KV for each.
"""

import argparse
import contextlib
import random
import sys
import time
from functools import partial

import torch

from benchmarks.support import parts
from benchmarks.support.parts import Table
from benchmarks.support.remote import Remote
from benchmarks.support.servers import GIB, KVShmServer
from kvshm._bench.figures import spread, summarize

NO_CACHE, OFFLOADER = "no cache", "vLLM's offloader"
_POOL_GIB = 4
_TAIL_TOKENS = 15  # past the last chunk, and under a block, so that all hit the same length
_SETTINGS = {"kv_cache_memory_bytes": 2 * GIB, "gpu_memory_utilization": 0.1}


def contenders(url, routes):
    def connector(route):
        extra = {"kvshm.server_urls": url, "kvshm.transport": route}
        config = {"kv_connector": "KVShmConnector", "kv_role": "kv_both"}
        return {"kv_transfer_config": config | {"kv_connector_extra_config": extra}}

    return {NO_CACHE: {}} | {f"kvshm on {route}": connector(route) for route in routes}


def measure(model, settings_by_name, hit_tokens, rounds):
    prompt = random.Random(0).choices(range(10, 60), k=hit_tokens + _TAIL_TOKENS)
    common = {"max_model_len": len(prompt) + 16, "enable_prefix_caching": True}
    env, turns = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, {}
    with contextlib.ExitStack() as stack:
        for name, settings in settings_by_name.items():
            parts.say(f"    starting {name}")
            remote = Remote(
                "benchmarks.support.vllm_engine:Engine", model, common | settings, env=env
            )
            stack.enter_context(remote).call("generate", [prompt], 8)
            expected_tokens = 0 if name == NO_CACHE else hit_tokens
            turns[name] = partial(_first_token_s, remote, prompt, expected_tokens)
        samples = parts.take_turns(turns, rounds, warm_rounds=2)
    return {name: summarize(seconds) for name, seconds in samples.items()}


def _first_token_s(remote, prompt, expected_tokens):
    for _ in range(100):
        if remote.call("forget"):
            break
        time.sleep(0.05)
        remote.call("generate", [prompt[:1]], 1)  # a step, in which it hears of its stores
    seconds, ((cached_tokens, *_),) = remote.call("generate", [prompt], 1)
    if cached_tokens != expected_tokens:
        raise remote.failure(f"{cached_tokens} tokens hit, not {expected_tokens}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=7936, help="that hit; a multiple of 256")
    parser.add_argument("--quick", action="store_true", help="one round: a check, not a result")
    options = parser.parse_args()
    if options.tokens <= 0 or options.tokens % 256:
        parser.error("--tokens must be a multiple of 256, the size of a chunk")
    if not torch.cuda.is_available():
        parts.say("this needs a real GPU, and vLLM built for CUDA")
        sys.exit(parts.SKIPPED_STATUS)
    with KVShmServer(_POOL_GIB * GIB) as server:
        settings = contenders(server.url, ("cuda_ipc", "mapped", "ring"))
        settings[OFFLOADER] = {"kv_offloading_size": _POOL_GIB, "kv_offloading_backend": "native"}
        settings = {name: _SETTINGS | each for name, each in settings.items()}
        results = measure(options.model, settings, options.tokens, 1 if options.quick else 15)
    title = f"Time to first token on {torch.cuda.get_device_name()}: {options.tokens} tokens hit"
    rows = [[name, spread(summary, 1e3)] for name, summary in results.items()]
    print(Table(title, [options.model, "ms, median (quartiles)"], rows).markdown())


if __name__ == "__main__":
    main()
