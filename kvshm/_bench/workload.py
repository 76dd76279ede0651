"""A paged KV cache, and fresh prompts to move through it, whose every byte is checked."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvshm._bench.geometry import Geometry
from kvshm.connector.library import Client
from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Ints

_DTYPES = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32}
_VOCABULARY = 100_000


@dataclass(frozen=True)
class Prompt:
    tokens: Ints
    sources: Ints  # the blocks that hold its KV
    destinations: Ints  # other blocks, to load it into


class PagedKV:
    """A tensor for each layer, laid out as vLLM's: block, head, token, keys and values."""

    def __init__(self, geometry: Geometry, max_tokens: int, device: str = "cpu") -> None:
        self.geometry = geometry
        self._random = np.random.default_rng()  # unseeded, so that no two ever share a prompt
        blocks = max_tokens // geometry.block_size
        # Block 0 is left alone, as in vLLM.
        ids = 1 + self._random.permutation(2 * blocks)
        self._sources, self._destinations = ids[:blocks], ids[blocks:]
        shape = geometry.layers, 1 + 2 * blocks, geometry.piece_bytes // 8
        words = torch.empty(shape, dtype=torch.int64, device=device)
        self._on_gpu = words.is_cuda
        # Through numpy on the CPU: torch's threads would go on spinning into the timed copy.
        self._words: Any = words if self._on_gpu else words.numpy()
        for layer in self._words:
            noise = self._random.integers(1, 1 << 63, layer.shape)
            layer[:] = torch.from_numpy(noise).to(device) if self._on_gpu else noise
        block = geometry.kv_heads, geometry.block_size, 2 * geometry.head_dim
        self.layers = [layer.view(_DTYPES[geometry.item_bytes]).view(-1, *block) for layer in words]

    def fresh_prompt(self, tokens: int) -> Prompt:
        """New tokens and KV in a new order, so that what an earlier round left cannot pass."""
        blocks = tokens // self.geometry.block_size
        prompt = Prompt(
            self._random.integers(0, _VOCABULARY, tokens),
            self._random.permutation(self._sources)[:blocks],
            self._random.permutation(self._destinations)[:blocks],
        )
        self._words[:, prompt.sources, 0] = int(self._random.integers(1, 1 << 63))
        self._words[:, prompt.destinations] = 0
        if self._on_gpu:
            torch.cuda.synchronize()
        return prompt

    def check(self, prompt: Prompt, carrier: str) -> None:
        for number, layer in enumerate(self._words):
            if not (layer[prompt.sources] == layer[prompt.destinations]).all():
                raise Error(
                    f"{carrier} returned wrong bytes in layer {number}; "
                    "do not use it here, and report this with the output of `kvshm doctor`"
                )


def check_moved(moved_tokens: int, prompt: Prompt, carrier: str) -> None:
    if moved_tokens != len(prompt.tokens):
        raise Error(
            f"{carrier} moved {moved_tokens} of {len(prompt.tokens)} tokens, so its time means "
            "nothing; check that the pool holds the prompt"
        )


def round_trip(client: Client, kv: PagedKV, tokens: int, route: str) -> tuple[float, float]:
    """Store a fresh prompt and load it into other blocks. Returns the bytes a second of each."""
    prompt = kv.fresh_prompt(tokens)
    start = time.perf_counter()
    stored = client.store(prompt.tokens, prompt.sources).result()
    middle = time.perf_counter()
    loaded = client.retrieve(prompt.tokens, prompt.destinations).result()
    end = time.perf_counter()
    check_moved(min(stored, loaded), prompt, route)
    kv.check(prompt, route)
    size_bytes = tokens * kv.geometry.token_bytes
    return size_bytes / (middle - start), size_bytes / (end - middle)
