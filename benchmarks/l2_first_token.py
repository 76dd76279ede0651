"""The first token of a long prompt behind a fast, a slow and a dead L2, on real vLLM.

L2 is a small S3 endpoint on loopback, whose link is throttled to a multiple of the engine's speed.
"""

import argparse
import contextlib
import os
import tempfile
import time

from benchmarks.support.servers import KVShmServer
from kvshm.transport.client.session import ask_once
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.address import Address
from tests.engine import inside
from tests.engine.harness import Host, prompt, same_output
from tests.engine.models import LLAMA_TOKEN_BYTES, write_model
from tests.l2 import endpoints

SHORT_TOKENS = 1000


def first_token(engine, tokens):
    engine.call(inside.reset_prefix_cache)
    start = time.perf_counter()
    (reply,) = engine.call(inside.generate, [tokens], max_tokens=1)
    seconds = time.perf_counter() - start
    engine.call(inside.settle)
    return seconds, reply


def behind_throttled_l2(without, engine, server, endpoint, length):
    tokens = prompt(1, length)
    prefill_s, expected = first_token(without, tokens)
    print(f"no L2: {length} tokens in {prefill_s:.2f} s")
    first_token(engine, tokens)
    for speedup in 2, 0.5:
        server.wait_until(lambda: not server.status()["l2_queued_chunks"])
        ask_once(Address.parse(server.url), messages.Clear(), messages.Done)
        endpoint.bytes_per_s = speedup * length * LLAMA_TOKEN_BYTES / prefill_s
        seconds, reply = first_token(engine, tokens)
        assert same_output(reply, expected), "the output differs"
        if speedup > 1:
            target, met = "all whole chunks", reply.cached_tokens == (length - 1) // 256 * 256
        else:
            target, met = "1.2 times at most", seconds <= 1.2 * prefill_s
        print(
            f"L2 at {speedup} times that speed: {reply.cached_tokens} tokens loaded, first token "
            f"after {seconds:.2f} s, {seconds / prefill_s:.2f} times as late; "
            f"target {target}: {'met' if met else 'missed'}"
        )


def behind_dead_l2(without, engine, server, endpoint):
    server.wait_until(lambda: not server.status()["leased_chunks"])
    endpoint.stalled = {"HEAD", "GET", "PUT"}
    prompts = [prompt(seed, SHORT_TOKENS) for seed in range(2, 6)]
    delays = [first_token(engine, it)[0] - first_token(without, it)[0] for it in prompts]
    print("a dead L2 delays requests in turn by", ", ".join(f"{it:.2f} s" for it in delays))
    endpoint.stalled = set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short prompt: a check, no result")
    parser.add_argument("--tokens", type=int, default=16_000, help="the prompt's length")
    options = parser.parse_args()
    length = 4000 if options.quick else options.tokens
    pool_bytes = 2 * length * LLAMA_TOKEN_BYTES + (32 << 20)
    settings = {
        "max_model_len": length + 1,
        "hf_overrides": {"max_position_embeddings": length + 1},
        "kv_cache_memory_bytes": pool_bytes,
    }
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context
        folder = keep(tempfile.TemporaryDirectory())
        endpoint = keep(contextlib.closing(endpoints.FaultyEndpoint()))
        os.environ.update(endpoints.environment(endpoint.port))
        host = keep(Host(folder))
        model = host.run(write_model, "llama", f"{folder}/model")
        servers = [keep(KVShmServer(pool_bytes, flags=it)) for it in ((), ("--l2", "s3://bucket"))]
        engines = [keep(host.start(model, server.url, **settings)) for server in servers]
        for engine in engines:
            first_token(engine, prompt(0, SHORT_TOKENS))
        behind_throttled_l2(*engines, servers[1], endpoint, length)
        behind_dead_l2(*engines, servers[1], endpoint)


if __name__ == "__main__":
    main()
