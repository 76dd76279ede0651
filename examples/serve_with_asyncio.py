"""Use the library from asyncio: several requests share a prefix, and none blocks the event loop.

python examples/serve_with_asyncio.py
"""

import asyncio

import torch

import kvshm

BLOCK_SIZE = 16
REQUESTS, REQUEST_BLOCKS = 4, 64
DOCUMENT = list(range(768))


def compute(tokens: list[int]) -> torch.Tensor:
    """In place of a model: a block of KV for each 16 tokens."""
    return torch.tensor(tokens, dtype=torch.float32).view(-1, BLOCK_SIZE, 1).expand(-1, -1, 64)


async def answer(client: kvshm.Client, kv: torch.Tensor, number: int) -> int:
    """Fill a request's own blocks, and return how many tokens came from the cache."""
    tokens = DOCUMENT + [1000 + number] * client.chunk_size
    blocks = list(range(number * REQUEST_BLOCKS, (number + 1) * REQUEST_BLOCKS))
    # A cancelled wait stops no copy. The blocks are kvshm's until its own future is done.
    loaded = await asyncio.wrap_future(client.retrieve(tokens, blocks))
    kv[blocks[loaded // BLOCK_SIZE :]] = compute(tokens[loaded:])
    await asyncio.wrap_future(client.store(tokens, blocks))
    if not torch.equal(kv[blocks], compute(tokens)):
        raise RuntimeError("the loaded KV differs from the computed one")
    return loaded


async def main(url: str) -> None:
    kv = torch.zeros(REQUESTS * REQUEST_BLOCKS, BLOCK_SIZE, 64)
    # Only `store` and `retrieve` return at once. The other calls wait, so they get a thread.
    client = await asyncio.to_thread(kvshm.connect, url, "example")
    try:
        await asyncio.to_thread(client.register, [kv], BLOCK_SIZE)
        print("the first request loaded", await answer(client, kv, 0), "tokens")
        others = await asyncio.gather(*(answer(client, kv, n) for n in range(1, REQUESTS)))
        print("the others loaded", *others)
    finally:
        await asyncio.to_thread(client.close)


if __name__ == "__main__":
    with kvshm.serve(l1_size_gb=0.0625) as server:
        asyncio.run(main(server.url))
