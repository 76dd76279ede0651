"""L2: reloads from a directory or a Valkey beside plain reads, and hits beside a stalled bucket."""

import argparse
import contextlib
import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import kvshm
from benchmarks.support.servers import KVShmServer
from kvshm._bench import figures
from kvshm._bench.geometry import LLAMA_8B
from kvshm._bench.workload import PagedKV, check_moved
from kvshm.server.l2.valkey_client import ValkeyClient
from kvshm.server.l2.valkey_url import ValkeyUrl
from kvshm.transport.client.session import ask_once
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.address import Address
from tests.l2 import valkeys
from tests.support.tools import FOLDER

TOKENS = 2048
POOL_BYTES = 1 << 30


@contextlib.contextmanager
def client_of(kv, *flags):
    with KVShmServer(POOL_BYTES, flags=flags) as server, kvshm.connect(server.url) as client:
        server.wait_for_pool()
        client.register(kv.layers, kv.geometry.block_size)
        yield server, client


def timed(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def read_plainly(paths, buffer):
    for path, row in zip(paths, buffer, strict=True):
        with open(path, "rb", buffering=0) as file:
            assert file.readinto(row) == len(row)


@contextlib.contextmanager
def stored_in(url, kv):
    """Store a prompt, and give a function that times its reload into an empty L1."""
    prompt = kv.fresh_prompt(TOKENS)
    with client_of(kv, "--l2", url, "--l2-deadline-s", 60) as (server, client):

        def reload():
            ask_once(Address.parse(server.url), messages.Clear(), messages.Done)
            seconds, found = timed(client.lookup, prompt.tokens)
            check_moved(found, prompt, "L2")
            return seconds

        client.store(prompt.tokens, prompt.sources).result()
        server.wait_until(lambda: not server.status()["l2_queued_chunks"])
        yield reload
        client.retrieve(prompt.tokens, prompt.destinations).result()
        kv.check(prompt, "L2")


def reload_from_directory(kv, rounds):
    with tempfile.TemporaryDirectory() as folder, stored_in(folder, kv) as reload:
        os.sync()
        paths = sorted(Path(folder).glob("*/*"))
        buffer = np.ones((len(paths), paths[0].stat().st_size), np.uint8)
        times = [(timed(read_plainly, paths, buffer)[0], reload()) for _ in range(rounds)]
    plain, reloads = zip(*times, strict=True)
    compare("reload into L1", reloads, "plain read, one thread", plain, buffer.nbytes, 0.7)


def reload_from_valkey(kv, rounds, nodes):
    """Plain reads are GETs of the same values, by a client set up alike, and are thrown away."""
    with (
        tempfile.TemporaryDirectory() as folder,
        valkeys.Store(folder, nodes) as store,
        stored_in(store.url, kv) as reload,
        ValkeyClient(ValkeyUrl.parse(store.url)).connected() as client,
        ThreadPoolExecutor(8) as threads,
    ):
        keys = list(store.keys())

        def get_all(map_keys):
            return timed(lambda: sum(map_keys(lambda key: len(client.get(key)), keys)))[0]

        times = [(get_all(map), get_all(threads.map), reload()) for _ in range(rounds)]
    one, eight, reloads = zip(*times, strict=True)
    plain, how = min((one, "one thread"), (eight, "eight threads"), key=lambda it: sum(it[0]))
    name = "reload from a Valkey" if nodes == 1 else f"reload from a cluster of {nodes}"
    compare(
        name, reloads, f"plain GETs, best on {how}", plain, TOKENS * kv.geometry.token_bytes, 0.8
    )


def hit_beside_stalled_bucket(kv, rounds):
    def hit(client, prompt):
        """As in a chat: the prompt runs past what is cached, which is what makes L2 be asked."""
        client.lookup(np.concatenate([prompt.tokens, prompt.tokens[:256]]))
        return client.retrieve(prompt.tokens, prompt.destinations).result()

    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        endpoint = f"http://127.0.0.1:{never_answers.getsockname()[1]}"
        os.environ.update(AWS_ENDPOINT_URL_S3=endpoint, AWS_ENDPOINT_URL=endpoint)
        os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
        with client_of(kv) as (_, alone), client_of(kv, "--l2", "s3://stalled") as (_, stalled):
            samples = {alone: [], stalled: []}
            for _ in range(2 * rounds):
                for client, times in samples.items():
                    prompt = kv.fresh_prompt(TOKENS)
                    client.store(prompt.tokens, prompt.sources).result()
                    seconds, loaded = timed(hit, client, prompt)
                    check_moved(loaded, prompt, "L1")
                    kv.check(prompt, "L1")
                    times.append(seconds)
            assert not stalled.stats()["l2_healthy"]
    size_bytes = TOKENS * kv.geometry.token_bytes
    compare(
        "L1 hit, L2 stalled", samples[stalled], "L1 hit, no L2", samples[alone], size_bytes, 0.95
    )
    print(f"the first hit, which found the stall, took {samples[stalled][0]:.2f} s")


def compare(name, seconds, baseline_name, baseline_seconds, size_bytes, target):
    for label, samples in ((baseline_name, baseline_seconds), (name, seconds)):
        rates = figures.summarize([size_bytes / sample for sample in samples])
        print(f"{label}: {figures.spread(rates, 1e-9)} GB/s")
    ratio = statistics.median(baseline_seconds) / statistics.median(seconds)
    print(f"ratio {ratio:.2f}, target {target}: {'met' if ratio >= target else 'missed'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round: a check, not a result")
    rounds = 1 if parser.parse_args().quick else 15
    kv = PagedKV(LLAMA_8B, TOKENS)
    reload_from_directory(kv, rounds)
    if (FOLDER / "valkey-server").exists():
        for nodes in 1, 3:
            reload_from_valkey(kv, rounds, nodes)
    else:
        print("Valkey is left out; `scripts/install.sh tools .venv` installs it")
    hit_beside_stalled_bucket(kv, rounds)


if __name__ == "__main__":
    main()
