"""Share paged tensors between two processes: one stores a prompt's KV, and the other loads it.

python examples/share_tensors.py
"""

import multiprocessing

import torch

import kvshm

TOKENS = list(range(1024))
BLOCK_SIZE = 16
BLOCKS = len(TOKENS) // BLOCK_SIZE


def computed_kv() -> list[torch.Tensor]:
    """Four layers of [block, key or value, token, head, dimension]."""
    torch.manual_seed(0)
    return [torch.randn(BLOCKS, 2, BLOCK_SIZE, 4, 64) for _ in range(4)]


def produce(url: str) -> None:
    with kvshm.connect(url, namespace="example") as client:
        client.register(computed_kv(), BLOCK_SIZE)
        print("stored", client.store(TOKENS, range(BLOCKS)).result(30), "tokens", flush=True)


def consume(url: str) -> None:
    expected = computed_kv()
    kv = [torch.zeros_like(layer) for layer in expected]
    block_ids = torch.randperm(BLOCKS)  # any blocks will do
    with kvshm.connect(url, namespace="example") as client:
        client.register(kv, BLOCK_SIZE)
        loaded = client.retrieve(TOKENS, block_ids).result(30)
    equal = all(
        torch.equal(ours[block_ids], theirs) for ours, theirs in zip(kv, expected, strict=True)
    )
    print("loaded", loaded, "tokens,", "every byte equal" if equal else "BUT THEY DIFFER")


if __name__ == "__main__":
    with kvshm.serve(l1_size_gb=0.0625) as server:
        producer = multiprocessing.get_context("spawn").Process(target=produce, args=(server.url,))
        producer.start()
        producer.join()
        consume(server.url)
