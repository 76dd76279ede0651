"""Lookup latency by prompt length, idle and during bulk copies, and the latency of `view`."""

import contextlib
import time
from functools import partial

import zmq

from benchmarks.support import parts
from benchmarks.support.parts import Table, Target, ratio
from benchmarks.support.peer import Peer
from benchmarks.support.remote import Remote
from benchmarks.support.servers import LMCACHE_PYTHON, NO_LMCACHE, KVShmServer
from kvshm._bench.figures import summarize
from kvshm._bench.geometry import LLAMA_8B, Geometry
from kvshm.connector import engine
from kvshm.transport.protocol import messages

BARE = "bare ZMQ round trip"
READY = "hashes ready"
SCHEDULER = "hashes ready, polled as by vLLM's scheduler"
HASHING = "from tokens"
_CHUNK_TOKENS = 256
_TARGET_TOKENS = 8192
_BULK_TOKENS = 2048
_SLIGHT = Geometry(1, 1, 4)  # a lookup's cost does not depend on the bytes behind it
_BATCH = 50


def measure(options):
    from benchmarks.support.carriers import ROUTES, KVShm
    from kvshm._bench.workload import PagedKV

    lengths, rounds, bulk_tokens = (256, 2048, _TARGET_TOKENS, 32768, 131072), 20, _BULK_TOKENS
    if options.quick:
        lengths, rounds, bulk_tokens = (256, _TARGET_TOKENS), 1, 256
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        server = enter(KVShmServer(3 * bulk_tokens * LLAMA_8B.token_bytes))
        server.wait_for_pool()
        copier = enter(
            Remote("benchmarks.support.client_process:Routes", bulk_tokens, server.url, server.pid)
        )
        bare = _bare_round_trip(stack)
        slight = enter(KVShm("mapped", PagedKV(_SLIGHT, max(lengths)), server.url, server.pid))
        large = enter(KVShm("mapped", PagedKV(LLAMA_8B, bulk_tokens), server.url, server.pid))
        peer = Peer(stack, LLAMA_8B, bulk_tokens) if LMCACHE_PYTHON.exists() else None
        if peer:
            peer.round_trip(bulk_tokens)
        else:
            parts.say(NO_LMCACHE)
        copier.ready()

        large.round_trip(bulk_tokens)
        turns = {BARE: bare, HASHING: partial(_batch, _from_tokens(large), bulk_tokens)}
        turns["view, opened"] = partial(_views, large, closing=False)
        turns["view, opened and closed"] = partial(_views, large, closing=True)
        if peer:
            turns["LMCache"] = partial(peer.client.call, "time_lookups", bulk_tokens, 10)
        result = {"tokens": bulk_tokens, "llama": _pooled(turns, rounds), "by_load": {}}
        _check_view(large)

        for load in ("idle", *ROUTES):
            parts.say(f"    {load}")
            rows = result["by_load"][load] = {}
            for tokens in lengths:
                slight.round_trip(tokens)
                with _lookup_turns(slight) as turns, _copying(copier, load, slight):
                    # A tail needs many samples, and only one length has a target for it.
                    more = 3 if tokens == _TARGET_TOKENS else 0.25
                    rows[str(tokens)] = _pooled({BARE: bare} | turns, max(1, int(rounds * more)))
    return result


def _batch(call, expected):
    seconds = []
    for _ in range(_BATCH):
        start = time.perf_counter()
        answer = call()
        seconds.append(time.perf_counter() - start)
        if answer != expected:
            raise RuntimeError(f"the answer was {answer!r}, not {expected!r}")
    return seconds


def _pooled(turns, rounds):
    batches = parts.take_turns(turns, rounds, warm_rounds=1)
    return {name: summarize([s for batch in each for s in batch]) for name, each in batches.items()}


def _bare_round_trip(stack):
    echo = stack.enter_context(Remote("benchmarks.support.zmq_peers:Echo"))
    socket = zmq.Context.instance().socket(zmq.DEALER)
    stack.callback(socket.close, 0)
    socket.connect(echo.call("address"))

    def call():
        socket.send(b"ping")
        return socket.recv()

    return partial(_batch, call, b"ping")


def _from_tokens(carrier):
    return partial(carrier.client.lookup, carrier.prompt.tokens)


@contextlib.contextmanager
def _lookup_turns(carrier):
    """vLLM brings its own hashes, so the two paths that take them are below the public API."""
    tokens, own = carrier.prompt.tokens, carrier.client._registered()
    lookup = messages.Lookup(own.namespace, own.keys(tokens))
    session, chunks = own.link.get(), len(tokens) // _CHUNK_TOKENS

    def polled():
        answer = lookups.send(lookup)
        while (found := lookups.wait(answer)) is None:
            lookups.end_step()
        lookups.end_step()
        return found

    endpoint = engine.Endpoint(carrier.client._address, 300, 10, "benchmark", "scheduler")
    with contextlib.closing(engine.open_lookups(endpoint)) as lookups:
        yield {
            READY: partial(_batch, lambda: session.call(lookup, messages.Done).chunks, chunks),
            SCHEDULER: partial(_batch, polled, chunks),
            HASHING: partial(_batch, _from_tokens(carrier), len(tokens)),
        }


@contextlib.contextmanager
def _copying(copier, load, carrier):
    if load == "idle":
        yield
        return
    # The view's lease keeps the copier's stores from evicting the prompt.
    with carrier.client.view(carrier.prompt.tokens):
        copier.call("start_copying", load)
        yield
        copier.call("stop_copying")


def _views(carrier, closing):
    tokens, seconds = carrier.prompt.tokens, []
    for _ in range(_BATCH):
        start = time.perf_counter()
        with carrier.client.view(tokens) as chunks:
            opened = time.perf_counter()
        seconds.append((time.perf_counter() if closing else opened) - start)
        if len(chunks) * _CHUNK_TOKENS != len(tokens):
            raise RuntimeError(f"the view had {len(chunks)} chunks of {len(tokens)} tokens")
    return seconds


def _check_view(carrier):
    """Each chunk holds its own blocks' pieces, in whatever order L1 keeps them."""
    import torch

    piece_bytes = carrier.kv.geometry.piece_bytes
    with carrier.client.view(carrier.prompt.tokens) as chunks:
        sources = carrier.prompt.sources.reshape(len(chunks), -1)
        for extents, blocks in zip(chunks, sources, strict=True):
            viewed = torch.cat(extents).view(-1, piece_bytes).numpy()
            stored = torch.cat([layer[blocks] for layer in carrier.kv.layers])
            stored = stored.flatten(1).view(torch.uint8).numpy()
            if sorted(map(bytes, viewed)) != sorted(map(bytes, stored)):
                raise RuntimeError("the view had wrong bytes")


def _microseconds(summary):
    return " / ".join(f"{summary[name] * 1e6:.0f}" for name in ("median", "p99"))


def tables(result):
    names = BARE, READY, SCHEDULER, HASHING
    by_length = [
        ["none" if load == "idle" else f"`{load}`", tokens, *(_microseconds(row[n]) for n in names)]
        for load, rows in result["by_load"].items()
        for tokens, row in rows.items()
    ]
    labels = {HASHING: "kvshm lookup, from tokens", "LMCache": "LMCache lookup, from tokens"}
    llama = [[labels.get(name, name), _microseconds(s)] for name, s in result["llama"].items()]
    return [
        Table("Lookup: microseconds, median / p99", ["Bulk copies", "Tokens", *names], by_length),
        Table(
            f"{result['tokens']} tokens of Llama-3.1-8B", ["", "Microseconds, median / p99"], llama
        ),
    ]


def targets(result):
    llama = result["llama"]
    rows = {load: by_length[str(_TARGET_TOKENS)] for load, by_length in result["by_load"].items()}
    idle = rows.pop("idle")
    lookup = f"Lookup of {_TARGET_TOKENS} tokens"
    faster = ratio(llama.get("LMCache"), llama[HASHING])
    view = ratio(llama["view, opened and closed"], llama[BARE])
    view_mib = result["tokens"] * LLAMA_8B.token_bytes >> 20
    return [
        Target(f"LMCache's lookup of {result['tokens']} tokens / kvshm's", faster, "at least", 10),
        *(
            Target(f"{lookup}, {name} / {BARE}", ratio(idle[name], idle[BARE]), "at most", 2)
            for name in (READY, SCHEDULER)
        ),
        *(
            Target(
                f"{lookup}, p99 during `{load}` copies / idle {BARE}",
                row[READY]["p99"] / idle[BARE]["median"],
                "under",
                20,
            )
            for load, row in rows.items()
        ),
        Target(f"`view` of {view_mib} MiB, opened and closed / {BARE}", view, "at most", 3),
    ]


if __name__ == "__main__":
    parts.main()
