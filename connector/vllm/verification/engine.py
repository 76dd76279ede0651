"""The engine that `kvshm verify` questions, through vLLM's public `LLM` class."""

import contextlib
import faulthandler
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import vllm
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvshm.connector.vllm.names import NAME
from kvshm.connector.vllm.verification import faults
from kvshm.connector.vllm.verification.faults import Fault
from kvshm.shm_layout.errors import Error

OUTPUT_TOKENS = 8
_TOP_TOKENS = 20
_HANG_S = 600  # for one request; a first one may compile kernels
_RESET_TRIES = 50


@dataclass(frozen=True)
class Completion:
    cached_tokens: int
    tokens: list[int]
    logprobs: list[dict[int, float]]  # of the likeliest tokens, at each place of the output
    first_token_s: float | None
    chunk_tokens: int | None  # None unless the engine caches


class Engine:
    """Runs the user's model and flags, with kvshm in place of any connector that those name."""

    release: str = vllm.__version__

    def __init__(self, model: str, flags: Sequence[str], url: str, transport: str) -> None:
        parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser())
        parser.error = _refuse_flags
        arguments = vllm.EngineArgs.from_cli_args(parser.parse_args(["--model", model, *flags]))
        arguments.kv_offloading_size, arguments.kv_events_config = None, None
        arguments.max_logprobs, arguments.disable_log_stats = _TOP_TOKENS, False
        arguments.kv_transfer_config = {
            "kv_connector": NAME,
            "kv_connector_module_path": faults.__name__,
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"kvshm.server_urls": url, "kvshm.transport": transport},
        }
        self._llm = vllm.LLM.from_engine_args(arguments)
        config = self._llm.llm_engine.model_config
        self.max_tokens: int = config.max_model_len
        size = config.get_vocab_size()
        self.plain_tokens = range(size // 8, size // 2)  # special ones are at either end

    def ask(
        self, prompt: list[int], load: bool = False, store: bool = False, fault: Fault | None = None
    ) -> Completion:
        """Answer greedily. kvshm neither loads nor stores unless it is asked to."""
        options = {"kvshm.skip_load": not load, "kvshm.skip_save": not store}
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=OUTPUT_TOKENS,
            ignore_eos=True,
            logprobs=_TOP_TOKENS,
            detokenize=False,
            extra_args={"kv_transfer_params": options, faults.FAULT_KEY: fault and fault.value},
        )
        with _exiting_on_a_hang():
            (output,) = self._llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        return _completion(output)

    def forget(self) -> None:
        """Empty vLLM's own prefix cache, and erase the KV, so that none can pass for loaded."""
        for _ in range(_RESET_TRIES):
            if self._llm.reset_prefix_cache():  # which waits for the stores under way
                self.ask([self.plain_tokens[0]], fault=Fault.ERASE_KV)
                return
            time.sleep(0.1)
            self.ask([self.plain_tokens[0]])  # a step, in which the engine hears of those
        raise Error("vLLM's own cache could not be emptied, since blocks stay in use")


def _completion(output: Any) -> Completion:
    (completion,) = output.outputs
    if completion.finish_reason != "length":
        raise Error(f"vLLM ended a request early, for the reason {completion.finish_reason!r}")
    return Completion(
        output.num_cached_tokens or 0,
        list(completion.token_ids),
        [{token: each.logprob for token, each in place.items()} for place in completion.logprobs],
        getattr(output.metrics, "first_token_latency", None),
        (output.kv_transfer_params or {}).get(faults.CHUNK_KEY),
    )


def _refuse_flags(message: str) -> NoReturn:
    raise Error(
        f"vLLM refuses its flags: {message}. Give the engine's flags alone, without those of its "
        "API server, such as --port"
    )


@contextlib.contextmanager
def _exiting_on_a_hang() -> Iterator[None]:
    faulthandler.dump_traceback_later(_HANG_S, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
