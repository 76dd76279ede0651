"""What runs within an engine's process."""

import hashlib
import time
from dataclasses import dataclass

from tests.support.servers import run_kvshm

llm = None


@dataclass
class Reply:
    cached_tokens: int
    tokens: list[int]
    logprobs: list[float]
    prompt_logprobs: list[float]
    params: dict | None = None  # its `kv_transfer_params`


def start(model, **options):
    from vllm import LLM

    global llm
    llm = LLM(model, **options)
    if options.get("pipeline_parallel_size", 1) > 1:
        llm.collective_rpc(_allocate_pipeline_buffers)


def _allocate_pipeline_buffers(worker):
    """vLLM does this in a warm-up, which its CPU worker skips in eager mode."""
    runner = worker.model_runner
    runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
        runner.max_num_tokens, runner.dtype, runner.device
    )


def core():
    return llm.llm_engine.engine_core.engine_core


def generate(prompts, lora=None, salt=None, options=None, **sampling):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    defaults = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}
    extra_args = {"kv_transfer_params": options} if options else None
    requests = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
    outputs = llm.generate(
        [request | {"cache_salt": salt} if salt else request for request in requests],
        SamplingParams(**defaults | sampling, extra_args=extra_args),
        lora_request=LoRARequest(**lora) if lora else None,
        use_tqdm=False,
    )
    replies = []
    for output in outputs:
        completion = output.outputs[0]
        assert completion.finish_reason == "length", completion.finish_reason
        replies.append(
            Reply(
                output.num_cached_tokens,
                list(completion.token_ids),
                _chosen(completion.token_ids, completion.logprobs),
                _chosen(output.prompt_token_ids, output.prompt_logprobs),
                output.kv_transfer_params,
            )
        )
    return replies


def settle(timeout_s=30):
    """Step until the last store has ended, as the loop of `vllm serve` does when idle."""
    deadline = time.monotonic() + timeout_s
    while core().scheduler.has_requests():
        assert time.monotonic() < deadline, "the connector still has work"
        llm.llm_engine.engine_core.get_output()
        time.sleep(0.001)


def reset_prefix_cache(**options):
    assert llm.reset_prefix_cache(**options)


@dataclass
class Pages:
    blocks: list[int]
    digests: dict[str, list[bytes]]  # by layer


def pages_of_a_prompt(tokens, length, poison=True, **sampling):
    """Run a prompt over poisoned KV memory, and digest each rank's pages of its first tokens."""
    if poison:
        reset_prefix_cache()  # or vLLM would hit the poison
        llm.collective_rpc(_poison)
    manager = core().scheduler.kv_cache_manager
    tables, free = [], manager.free
    manager.free = lambda r: (tables.append(manager.get_block_ids(r.request_id)[0]), free(r))[1]
    (reply,) = generate([tokens], **sampling)
    settle()
    manager.free = free
    blocks = tables[0][: length // core().scheduler.block_size]
    return reply, [Pages(blocks, each) for each in llm.collective_rpc(_digests, args=(blocks,))]


def _layers(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context
    return {name: layer.kv_cache for name, layer in layers.items() if hasattr(layer, "kv_cache")}


def _poison(worker):
    for tensor in _layers(worker).values():
        tensor.fill_(7)


def _bytes(tensor):
    import torch

    return tensor.contiguous().view(torch.uint8).cpu().numpy().tobytes()


def _digests(worker, blocks):
    return {
        name: [hashlib.sha256(_bytes(tensor[block])).digest() for block in blocks]
        for name, tensor in _layers(worker).items()
    }


def reload_weights():
    llm.collective_rpc("reload_weights")


def reset_weights():
    llm.collective_rpc("reset_weights")


def remove_adapter(number):
    assert llm.llm_engine.remove_lora(number)


def clear_before_each_load(url):
    """The prefix then leaves the cache between its lookup and its load."""
    connector = core().scheduler.connector
    admit = connector.update_state_after_alloc

    def clear_and_admit(request, blocks, external_tokens):
        if external_tokens:
            assert not run_kvshm("clear", "--url", url).returncode
        admit(request, blocks, external_tokens)

    connector.update_state_after_alloc = clear_and_admit


def release():
    import vllm

    return vllm.__version__


def stop():
    if llm:
        llm.llm_engine.engine_core.shutdown()


def _chosen(tokens, steps):
    return (
        [step[token].logprob for token, step in zip(tokens, steps, strict=True) if step]
        if steps
        else []
    )
