"""Ways to run `kvshm verify`: the command, or its trials in a process of a warm host."""

import os
import subprocess

from tests.support.servers import KVSHM

TINY = ["--skip-tokenizer-init", "--max-model-len", "2048", "--kv-cache-memory-bytes", "256M"]
ON_CPU = [*TINY, "--enforce-eager", "--dtype", "float32", "--gpu-memory-utilization", "0.05"]


def run_verify(*arguments, **environment):
    eager = {"TORCH_COMPILE_DISABLE": "1"} if "--enforce-eager" in arguments else {}
    env = os.environ | eager | environment
    command = [*KVSHM, "verify", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=580, env=env)


def run_trials(model, flags, url, spoiled_group=None):
    """Each store of a spoiled group takes its last block from the neighbouring one."""
    from kvshm._verify import trials
    from kvshm.connector.transfers import Transfers

    store = Transfers.store

    def store_other_bytes(transfers, request, block_ids):
        block_ids[spoiled_group][-1:] -= 1
        return store(transfers, request, block_ids)

    if spoiled_group is not None:
        Transfers.store = store_other_bytes
    return trials.run_trials(model, flags, url, "auto")


def change_of_an_own_hit_by_erasing(model, url):
    from kvshm._verify.findings import distance
    from kvshm.connector.vllm.verification.engine import Engine
    from kvshm.connector.vllm.verification.faults import Fault

    engine, prompt = Engine(model, ON_CPU, url, "auto"), list(range(10, 400))
    _, before = engine.ask(prompt), engine.ask(prompt)
    engine.ask([5], fault=Fault.ERASE_KV)
    after = engine.ask(prompt)
    return distance(before.tokens, before.logprobs, after.tokens, after.logprobs)
