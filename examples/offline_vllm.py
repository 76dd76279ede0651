"""Offline vLLM with a cache of its own, and no second command.

python examples/offline_vllm.py MODEL ['{"more": "arguments for vllm.LLM"}']
"""

import json
import sys

from vllm import LLM, SamplingParams

import kvshm

if __name__ == "__main__":
    model, options = sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else {}
    with kvshm.serve(l1_size_gb=0.5) as server:
        llm = LLM(
            model,
            enable_prefix_caching=False,  # only so that the second run's hit is kvshm's
            kv_transfer_config={
                "kv_connector": "KVShmConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"kvshm.server_urls": server.url},
            },
            **options,
        )
        prompt = {"prompt_token_ids": list(range(100, 1000))}
        sampling = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
        for run in "first", "second":
            (result,) = llm.generate(prompt, sampling, use_tqdm=False)
            output = list(result.outputs[0].token_ids)
            print(f"{run} run: {result.num_cached_tokens} cached tokens, output {output}")
        llm.llm_engine.engine_core.shutdown()  # before its server goes
