"""A real `vllm serve` on a loopback port, and a client that times each token of its replies."""

import asyncio
import contextlib
import itertools
import json
import random
import sys
import time
from dataclasses import dataclass, field

import aiohttp

from benchmarks.support.remote import Process
from benchmarks.support.servers import free_ports

_START_TIMEOUT_S = 900
_RESET_TIMEOUT_S = 60
_STREAM_TOKENS = 2000
_STEPS_BETWEEN_ARRIVALS = 8
_JSON = {"Content-Type": "application/json"}


@dataclass
class Reply:
    """When a request was sent, and when each of its tokens came."""

    sent_at: float = 0.0
    token_times: list[float] = field(default_factory=list)
    cached_tokens: int = 0

    @property
    def first_token_s(self):
        return self.token_times[0] - self.sent_at


class VllmServe(Process):
    def __init__(self, model, flags, env, python=sys.executable):
        (port,) = free_ports(1)
        self._url = f"http://127.0.0.1:{port}"
        command = python, "-m", "vllm.entrypoints.cli.main", "serve", model
        listen = "--host", "127.0.0.1", "--port", port, "--disable-uvicorn-access-log"
        tokens_only = "--skip-tokenizer-init", "--enable-prompt-tokens-details"
        # Development mode opens the endpoint that empties vLLM's own cache.
        super().__init__(
            [*command, *listen, *tokens_only, *flags], env | {"VLLM_SERVER_DEV_MODE": "1"}
        )

    def wait_until_ready(self):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self._run(self._is_healthy):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("vLLM did not start")
            time.sleep(0.5)

    def forget(self):
        """Empty vLLM's own prefix cache, but not a connector's."""
        deadline = time.monotonic() + _RESET_TIMEOUT_S
        while not self._run(self._reset):
            if time.monotonic() > deadline:
                raise self.failure("vLLM's own cache could not be emptied")
            self.step()

    def step(self):
        """Make the engine step, so that it hears of aborted requests and of finished stores."""
        self.ask_together([[5]], 1)

    def ask_together(self, prompts, output_tokens):
        """Send all the prompts at once, and return their replies."""
        bodies = [_body(prompt, output_tokens) for prompt in prompts]

        async def ask_all(session):
            return await asyncio.gather(*(self._ask(session, body, Reply()) for body in bodies))

        return self._run(ask_all)

    def ask_beside_streams(self, prompts, stream_prompts):
        """Send the prompts one after another, for one token each, while other requests decode.

        Return the prompts' replies, and the gaps between the streams' tokens meanwhile.
        """
        bodies = [_body(prompt, 1) for prompt in prompts]
        return self._run(self._ask_beside_streams, bodies, stream_prompts)

    async def _ask_beside_streams(self, session, bodies, stream_prompts):
        streams, replies = [Reply() for _ in stream_prompts], []
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._ask(session, _body(prompt, _STREAM_TOKENS), stream))
                for prompt, stream in zip(stream_prompts, streams, strict=True)
            ]
            await self._let_decode(streams, _STEPS_BETWEEN_ARRIVALS)
            began_at = time.perf_counter()
            for body in bodies:
                step_s = await self._let_decode(streams, _STEPS_BETWEEN_ARRIVALS)
                await asyncio.sleep(random.uniform(0, step_s))  # arrive at any point of a step
                replies.append(await self._ask(session, body, Reply()))
            await self._let_decode(streams, _STEPS_BETWEEN_ARRIVALS * (1 if bodies else 4))
            for task in tasks:
                task.cancel()
        meanwhile = ([at for at in stream.token_times if at > began_at] for stream in streams)
        return replies, [b - a for times in meanwhile for a, b in itertools.pairwise(times)]

    async def _let_decode(self, streams, steps):
        """Wait until every stream has so many more tokens. Return the mean time of a step."""
        started_at = time.perf_counter()
        for stream, count in [(each, len(each.token_times) + steps) for each in streams]:
            if count > _STREAM_TOKENS:
                raise self.failure("the decoding streams ended too early")
            while len(stream.token_times) < count:
                await asyncio.sleep(0.005)
        return (time.perf_counter() - started_at) / steps

    async def _ask(self, session, body, reply):
        reply.sent_at, usage = time.perf_counter(), None
        async with session.post("/v1/completions", data=body, headers=_JSON) as response:
            if response.status != 200:
                raise self.failure(f"vLLM refused a request: {await response.text()}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                now, event = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise self.failure(f"vLLM failed a request: {event['error']}")
                usage = event["usage"]  # one event may bring several tokens
                reply.token_times += [now] * (usage["completion_tokens"] - len(reply.token_times))
        if not usage:
            raise self.failure("vLLM gave no answer")
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return reply

    async def _is_healthy(self, session):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with session.get("/health") as response:
                return response.status == 200
        return False

    async def _reset(self, session):
        async with session.post("/reset_prefix_cache", raise_for_status=True) as response:
            return (await response.json())["success"]

    def _run(self, function, *arguments):
        async def with_session():
            unlimited = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(self._url, connector=unlimited) as session:
                return await function(session, *arguments)

        return asyncio.run(with_session())


def _body(prompt, output_tokens):
    sampling = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
    usage = {"include_usage": True, "continuous_usage_stats": True}
    return json.dumps({"prompt": prompt, "stream": True, "stream_options": usage} | sampling)
