"""Paged KV for tests, with a model in numpy of what every byte must be."""

import numpy as np
import torch


class HostBuffer:
    """A flat run of bytes. Device memory offers the same three methods."""

    def __init__(self, size_bytes):
        self._bytes = torch.zeros(size_bytes, dtype=torch.uint8)

    def read(self):
        return self._bytes.numpy().copy()

    def write(self, values):
        self._bytes.numpy()[:] = values

    def tensor(self, dtype, shape, strides, offset):
        """Strides and offset count elements."""
        return self._bytes.view(dtype).as_strided(shape, strides, offset)


def dense_strides(shape, order):
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return strides


class PagedKV:
    """Layers of shape [block, head, token, data] in one buffer of random bytes.

    `order` is the physical order, outermost first, with L for the layer and N for the token.
    """

    def __init__(
        self,
        buffer_type=HostBuffer,
        *,
        order="LBHNC",
        layers=3,
        blocks=96,
        heads=2,
        block_size=16,
        width=32,
        dtype=torch.float16,
        block_padding=0,
        seed=0,
    ):
        self.block_size, self.blocks = block_size, blocks
        self._shape = (layers, blocks, heads, block_size, width)
        physical = ["LBHNC".index(letter) for letter in order]
        self._strides = dense_strides(self._shape, physical)
        outer = physical[: order.index("B") + 1]
        unpadded = self._strides[1]
        for dim in outer:
            self._strides[dim] = self._strides[dim] // unpadded * (unpadded + block_padding)
        self._item_bytes = dtype.itemsize
        self._size_bytes = self._strides[physical[0]] * self._shape[physical[0]] * dtype.itemsize
        self.block_bytes = layers * heads * block_size * width * dtype.itemsize
        self.buffer = buffer_type(self._size_bytes)
        self.tensors = [
            self.buffer.tensor(dtype, self._shape[1:], self._strides[1:], layer * self._strides[0])
            for layer in range(layers)
        ]
        self.scramble(seed)

    def scramble(self, seed):
        random = np.random.default_rng(seed).bytes(self._size_bytes)
        self.buffer.write(np.frombuffer(random, np.uint8))

    def read(self):
        return self.buffer.read()

    def by_block(self, flat):
        """A view of a `read()` as [block, layer, head, token, data]."""
        items = flat.view(f"u{self._item_bytes}")
        strides = [stride * self._item_bytes for stride in self._strides]
        return np.lib.stride_tricks.as_strided(items, self._shape, strides).swapaxes(0, 1)

    def contents(self, block_ids):
        return self.by_block(self.read())[list(block_ids)]

    def expecting(self, block_ids, contents):
        """All of the memory as it must be after a load: the other blocks and the padding too."""
        flat = self.read()
        self.by_block(flat)[list(block_ids)] = contents
        return flat


def tokens_of(seed, count):
    return np.random.default_rng(seed).integers(0, 50_000, count).tolist()


def shuffled(kv, seed, count):
    return np.random.default_rng(seed).permutation(kv.blocks)[:count].tolist()
