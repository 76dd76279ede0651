"""Share a transformers model's KV between two processes.

    python examples/share_transformers_kv.py [MODEL]

One process reads a long document and stores its KV. The other is asked about the same document,
loads that KV, and computes only the rest. MODEL is any whose layers all use full attention.
"""

import multiprocessing
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvshm

DOCUMENT = " ".join(f"Locker {number} holds {number * 7 % 31} coins." for number in range(1, 116))
BLOCK_SIZE = 16
MAX_TOKENS = 2048


class CachedModel:
    def __init__(self, name: str, client: kvshm.Client) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.client = client
        # transformers grows its tensors as it goes, and kvshm needs some that stay in place.
        layers = self.model(torch.tensor([[0]])).past_key_values.layers
        _, heads, _, head_size = layers[0].keys.shape
        self.kv = torch.zeros(len(layers), 2, MAX_TOKENS, heads, head_size)
        client.register(list(self.kv.flatten(0, 1).unflatten(1, (-1, BLOCK_SIZE))), BLOCK_SIZE)
        self.block_ids = range(MAX_TOKENS // BLOCK_SIZE)

    def next_logits(self, tokens: list[int]) -> torch.Tensor:
        # Never the last token, since its logits come only from computing it.
        loaded = self.client.retrieve(tokens[:-1], self.block_ids).result(30)
        cache = DynamicCache()
        if loaded:
            for index, (keys, values) in enumerate(self.kv[:, :, None, :loaded].transpose(3, 4)):
                cache.update(keys, values, index)

        logits = self.model(torch.tensor([tokens[loaded:]]), past_key_values=cache).logits

        for ours, layer in zip(self.kv, cache.layers, strict=True):
            ours[:, : len(tokens)] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
        stored = self.client.store(tokens, self.block_ids).result(30)
        print(f"of {len(tokens)} tokens, loaded {loaded} and stored {stored}", flush=True)
        return logits[0, -1]


@torch.no_grad()
def ask(url: str, name: str, question: str) -> None:
    # The namespace must change whenever the KV would: with the weights, a revision or an adapter.
    with kvshm.connect(url, namespace=name) as client:
        cached = CachedModel(name, client)
        tokens = cached.tokenizer(f"{DOCUMENT} {question}").input_ids
        logits = cached.next_logits(tokens)
    expected = cached.model(torch.tensor([tokens])).logits[0, -1]
    same = torch.allclose(logits, expected, atol=1e-3)
    print("the logits are as without the cache" if same else "BUT THE LOGITS DIFFER", flush=True)


if __name__ == "__main__":
    model_name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    with kvshm.serve(l1_size_gb=0.5) as server:
        arguments = server.url, model_name, "Locker 3 holds"
        first = multiprocessing.get_context("spawn").Process(target=ask, args=arguments)
        first.start()
        first.join()
        ask(server.url, model_name, "The fullest locker is number")
