"""A real vLLM engine for a `Remote` to run."""

import time

from vllm import LLM, SamplingParams


class Engine:
    def __init__(self, model, settings):
        self._llm = LLM(model, skip_tokenizer_init=True, enforce_eager=True, **settings)

    def generate(self, prompts, output_tokens):
        """The seconds for all, and each prompt's cached tokens, output and its logprob."""
        sampling = SamplingParams(
            temperature=0, max_tokens=output_tokens, ignore_eos=True, logprobs=0, detokenize=False
        )
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        start = time.perf_counter()
        replies = self._llm.generate(inputs, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        return seconds, [
            (r.num_cached_tokens, list(r.outputs[0].token_ids), r.outputs[0].cumulative_logprob)
            for r in replies
        ]

    def close(self):
        self._llm.llm_engine.engine_core.shutdown()
