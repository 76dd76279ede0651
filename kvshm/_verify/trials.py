"""The questions that `kvshm verify` puts to an engine. Importing this imports vLLM."""

import random
import time
from collections.abc import Sequence
from typing import Any

from kvshm._verify.findings import Findings, Trial, distance
from kvshm.connector.vllm.verification.engine import OUTPUT_TOKENS, Completion, Engine
from kvshm.connector.vllm.verification.faults import Fault
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.session import ask_once
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.address import Address

_MOST_CHUNKS = 3
_PAST_EDGE_TOKENS = 8  # more than a drafter reads ahead, and less than a block
_QUOTED_TOKENS = 16
_OWN_REPEATS = 3
_WAIT_S = 20

Status = dict[str, Any]


def run_trials(model: str, flags: Sequence[str], url: str, transport: str) -> Findings:
    """Raises `Error`, with the reason, if the engine runs uncached or cannot be put to the test."""
    return _Trials(Engine(model, flags, url, transport), Address.parse(url)).run()


class _Trials:
    """The server must be this engine's alone, since its counters tell what each request loaded."""

    def __init__(self, engine: Engine, address: Address) -> None:
        self._engine, self._address, self._random = engine, address, random.Random(0)

    def run(self) -> Findings:
        route, chunk = self._wait_until_caching()
        room = self._engine.max_tokens - _PAST_EDGE_TOKENS - OUTPUT_TOKENS
        edge = min(_MOST_CHUNKS, room // chunk) * chunk
        if edge < 2 * chunk:
            least = 2 * chunk + _PAST_EDGE_TOKENS + OUTPUT_TOKENS
            raise Error(f"the prompts need two chunks; give a --max-model-len of {least} or more")
        # These come first, and so also warm the engine up.
        own_from_own, after_failed_load, after_wrong_load = self._controls(edge + _PAST_EDGE_TOKENS)
        lengths = {"before an edge": edge - 1, "on an edge": edge, "after an edge": edge + 1}
        trials = [self._trial(name, self._prompt(length)) for name, length in lengths.items()]
        prompt = self._prompt(edge)
        stored = prompt[: edge - chunk + _PAST_EDGE_TOKENS // 2] + self._tokens(
            _PAST_EDGE_TOKENS // 2
        )
        trials.append(self._trial("another suffix", prompt, stored))
        self._check_state(self._status())
        controls = own_from_own, after_failed_load, after_wrong_load
        return Findings(self._engine.release, route, chunk, trials, *controls)

    def _trial(self, name: str, prompt: list[int], stored: list[int] | None = None) -> Trial:
        """Answer the prompt after `stored`, or after itself, has been computed and stored."""
        if stored:
            self._engine.forget()
            recomputed = self._engine.ask(prompt)
            self._store(stored)
        else:
            recomputed = self._store(prompt)
        own = self._engine.ask(prompt)
        loaded, loaded_tokens = self._load(prompt)
        has_own = own.cached_tokens > 0
        return Trial(
            name,
            len(prompt),
            loaded_tokens,
            own.cached_tokens,
            _distance(loaded, recomputed),
            _distance(loaded, own) if has_own else None,
            _distance(own, recomputed) if has_own else None,
            recomputed.first_token_s,
            own.first_token_s if has_own else None,
            loaded.first_token_s if loaded_tokens else None,
        )

    def _controls(self, length: int) -> tuple[float, float, float]:
        """The distances among vLLM's own hits, after a failed load, and after a wrong one."""
        prompt, other = self._prompt(length), self._prompt(length)
        recomputed = self._store(prompt)
        own, *repeats = (self._engine.ask(prompt) for _ in range(_OWN_REPEATS))
        own_from_own = max(_distance(own, repeat) for repeat in repeats)

        found_before = self._status()["hit_tokens_total"]
        failed, loaded_tokens = self._load(prompt, Fault.FAIL_LOAD)
        if (status := self._status())["hit_tokens_total"] == found_before:
            self._check_state(status)
            raise Error(
                f"kvshm did not find a prompt of {length} tokens that the engine had just "
                f"computed; its server has stored {status['stored_chunks_total']} chunks, and had "
                f"no room for {status['refused_chunks_total']} (see --l1-size-gb)"
            )
        if loaded_tokens:
            raise Error("a load that was made to fail succeeded")

        self._store(other)
        self._load(other)
        wrong, loaded_tokens = self._load(prompt, Fault.SWAP_LOAD)
        if not loaded_tokens:
            self._check_state(self._status())
            raise Error("kvshm finds prompts, but its loads fail")
        return own_from_own, _distance(failed, recomputed), _distance(wrong, recomputed)

    def _store(self, prompt: list[int]) -> Completion:
        self._engine.forget()
        completion = self._engine.ask(prompt, store=True)
        self._settled_status()
        return completion

    def _load(self, prompt: list[int], fault: Fault | None = None) -> tuple[Completion, int]:
        """Answer with nothing but kvshm to hit. Return too the tokens that the server gave out."""
        self._engine.forget()
        before = self._settled_status()["loaded_tokens_total"]
        completion = self._engine.ask(prompt, load=True, fault=fault)
        return completion, self._settled_status()["loaded_tokens_total"] - before

    def _prompt(self, length: int) -> list[int]:
        """It ends by quoting from its start, so that a trained model looks there for its answer."""
        tokens = self._tokens(length - _QUOTED_TOKENS)
        return tokens + tokens[_QUOTED_TOKENS : 2 * _QUOTED_TOKENS]

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(self._engine.plain_tokens, k=count)

    # The server's view

    def _wait_until_caching(self) -> tuple[str, int]:
        """Return the engine's route, and the tokens in its chunks."""
        deadline = time.monotonic() + _WAIT_S
        while True:
            chunk_tokens = self._engine.ask(self._tokens(2), load=True, store=True).chunk_tokens
            status = self._status()
            if chunk_tokens and _caches(status) and status["client_details"]:
                return status["client_details"][0]["route"], chunk_tokens
            # An engine that has given up has no workers there, and no chunks.
            has_given_up = status["engines"] and not (chunk_tokens or status["clients"])
            if has_given_up or time.monotonic() > deadline:
                self._check_state(status)
                raise Error("the engine did not begin to cache; see its log")
            time.sleep(0.2)

    def _check_state(self, status: Status) -> None:
        if not _caches(status):
            reasons = [row["reason"] for row in status["engines"]] or ["it is not connected"]
            raise Error(f"the engine runs uncached: {reasons[0]}")

    def _settled_status(self) -> Status:
        """The status once no transfer is under way."""
        deadline = time.monotonic() + _WAIT_S
        while (status := self._status())["leased_chunks"]:
            if time.monotonic() > deadline:
                raise Error(f"a transfer has not ended in {_WAIT_S} s")
            time.sleep(0.01)
        return status

    def _status(self) -> Status:
        return ask_once(self._address, messages.Status(), messages.Report).status


def _caches(status: Status) -> bool:
    return bool(status["engines"]) and all(row["state"] != "uncached" for row in status["engines"])


def _distance(one: Completion, other: Completion) -> float:
    return distance(one.tokens, one.logprobs, other.tokens, other.logprobs)
