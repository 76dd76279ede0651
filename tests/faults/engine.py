"""A client whose KV is a function of the prompt, so that any process can check any load."""

import functools
import hashlib
import logging

import numpy as np
import torch

import kvshm
from tests.support.memory import tokens_of
from tests.support.routes import Route
from tests.support.servers import wait_until

WAIT_S = 60
CHUNK_TOKENS, CHUNK_BLOCKS = 256, 16
POOL_CHUNKS = 32  # of 1 MiB, in the smallest pool
PROMPT_CHUNKS = 10  # more than a ring holds
PROMPT_TOKENS = PROMPT_CHUNKS * CHUNK_TOKENS
CHURNED = range(8000, 8005)
MAPPED, RING = Route("mapped"), Route("ring")

_engine = None  # of a child


class Engine:
    def __init__(self, url, route=MAPPED, width=512):
        self.url, self.route, self.client = url, route, None
        self.kv = route.kv(layers=2, width=width, blocks=PROMPT_CHUNKS * CHUNK_BLOCKS)
        self._noise = self.kv.read()
        self._left = self._noise

    def __enter__(self):
        self.register()
        return self

    def __exit__(self, *_):
        self.close()

    def register(self):
        if not self.client:
            client = kvshm.connect(self.url, "faults", self.route.transport)
            client.register(self.kv.tensors, self.kv.block_size)
            self.client = client

    def close(self):
        if self.client:
            self.client.close()
        self.client = None

    def lookup(self, prompt):
        return self.client.lookup(tokens(prompt))

    def stats(self):
        return self.client.stats()

    def store(self, prompt, chunks=PROMPT_CHUNKS):
        """The source is overwritten the moment that the store is over."""
        self.kv.buffer.write(self._kv_of(prompt))
        try:
            return self.client.store(tokens(prompt, chunks), range(self.kv.blocks)).result(WAIT_S)
        finally:
            self._poison()

    def load(self, prompt):
        """The tokens loaded, having checked all of the memory."""
        self._poison()
        targets = range(self.kv.blocks)[::-1]
        try:
            loaded = self.client.retrieve(tokens(prompt), targets).result(WAIT_S)
            blocks = loaded // self.kv.block_size
            expected = self._left.copy()
            contents = self.kv.by_block(self._kv_of(prompt))[:blocks]
            self.kv.by_block(expected)[targets[:blocks]] = contents
            assert np.array_equal(self.kv.read(), expected), f"wrong bytes for prompt {prompt}"
            return loaded
        finally:
            self._poison()

    def holds(self, prompt):
        return np.array_equal(self.kv.read(), self._kv_of(prompt))

    def is_untouched(self):
        """Has nothing written to the blocks since the last transfer ended?"""
        return np.array_equal(self.kv.read(), self._left)

    def attempt(self, *actions):
        """Each action's result, or the `kvshm.Error` that it raised."""
        outcomes = []
        for name, *arguments in actions:
            try:
                outcomes.append(getattr(self, name)(*arguments))
            except kvshm.Error as error:
                outcomes.append(kvshm.Error(str(error)))
                if not self.client:
                    break
        return outcomes

    def recover(self, prompt):
        """Store and load as soon as the client is connected again, which it sees to itself."""
        actions = ("register",), ("store", prompt), ("load", prompt)
        wait_until(lambda: self.attempt(*actions)[-1] == PROMPT_TOKENS, WAIT_S)

    def _kv_of(self, prompt):
        mask = np.random.default_rng(prompt).integers(1, 1 << 63, dtype=np.uint64)
        return (self._noise.view(np.uint64) ^ mask).view(np.uint8)

    def _poison(self):
        self.kv.buffer.write(self._left)


def tokens(prompt, chunks=PROMPT_CHUNKS):
    return tokens_of(prompt, PROMPT_TOKENS)[: chunks * CHUNK_TOKENS]


def bytes_of(chunks):
    """A digest of a view, which must not be empty."""
    assert chunks
    return hashlib.sha256(b"".join(p.numpy().tobytes() for c in chunks for p in c)).digest()


def assert_pool_is_whole(server, prompts=range(9000, 9004)):
    """No lease is left, and every byte of the pool can hold a new chunk."""
    wait_until(lambda: server.status()["leased_chunks"] == 0)
    chunks = POOL_CHUNKS // len(prompts)
    with Engine(server.url) as engine:
        for prompt in prompts:
            assert engine.store(prompt, chunks) == chunks * CHUNK_TOKENS
        assert [engine.lookup(prompt) for prompt in prompts] == [chunks * CHUNK_TOKENS] * 4
    status = server.status()
    assert status["used_bytes"] == status["capacity_bytes"]


def churn(engine):
    """Overwrite all of the pool that is not leased."""
    for prompt in CHURNED:
        assert engine.store(prompt, 8) == 8 * CHUNK_TOKENS
    assert engine.load(CHURNED[-1]) == 8 * CHUNK_TOKENS


# For `Child.run`


def create(*arguments):
    global _engine
    torch.set_num_threads(1)  # its thread pool does not survive a fork
    logging.getLogger("kvshm").setLevel(logging.ERROR)
    _engine = Engine(*arguments)


def own():
    return _engine


def _on_own(name, *arguments):
    return getattr(_engine, name)(*arguments)


def method(name):
    return functools.partial(_on_own, name)
