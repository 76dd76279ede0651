"""A pool that version 1 of the format left after a SIGKILL. It must open in every later release.

`python -m tests.faults.test_kept_sample` wrote it. Never write it again: add one for a new version.
"""

import tempfile
from pathlib import Path

import torch

import kvshm
from tests.support.kept import own_name, pack, unpacked
from tests.support.servers import ServerProcess

SAMPLE = Path(__file__).with_name("kept_pool_1.tar.gz")
FLAGS = "--eviction-trigger-watermark", 1 / 1024  # of 64 MiB
CHUNK_TOKENS = 4


def attach(server, name, words):
    kv = torch.zeros(256, words, dtype=torch.int32)
    client = kvshm.connect(server.url, name)
    client.register([kv], CHUNK_TOKENS)
    return client, kv


def prompt(number, chunks):
    return [number] * (chunks * CHUNK_TOKENS)


def contents(number, kv):
    return torch.arange(kv.numel(), dtype=torch.int32).view(kv.shape) % 251 + number


def test_the_sample_opens(start_server):
    with unpacked(SAMPLE) as name:
        server = start_server("--keep-l1", name, *FLAGS, chunk_size=CHUNK_TOKENS)
        status = server.status()
        assert (status["chunks"], status["leased_chunks"]) == (58, 0)
        assert [row["chunks"] for row in status["models"] if "wide" in row["label"]] == [2]
        assert "WARNING" not in server.log
        for namespace, words, number, chunks in ("narrow", 256, 1, 1), ("wide", 1024, 100, 2):
            client, kv = attach(server, namespace, words)
            with client:
                loaded = client.retrieve(prompt(number, chunks), range(chunks)).result()
            assert loaded == chunks * CHUNK_TOKENS
            assert torch.equal(kv[:chunks], contents(number, kv)[:chunks])


def write():
    """It has entries of one extent and of many, labels, a retention and a hold."""
    with own_name() as name, tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(Path(folder, "log"), "--keep-l1", name, *FLAGS, chunk_size=4)
        narrow, kv = attach(server, "narrow", 256)
        for number in range(64):
            kv[:] = contents(number, kv)
            narrow.store(prompt(number, 1), [0]).result()
        for number in range(1, 64, 2):  # which leaves gaps to evict
            narrow.lookup(prompt(number, 1))
        wide, kv = attach(server, "wide", 1024)
        kv[:] = contents(100, kv)
        wide.store(prompt(100, 2), [0, 1], retain_s=60).result()
        with wide.view(prompt(100, 2)):
            server.kill()
            pack(name, SAMPLE)
        server.close()


if __name__ == "__main__":
    write()
