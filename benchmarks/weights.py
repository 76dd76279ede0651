"""How fast a rank digests its weights, on the CPU and on a GPU if there is one."""

import argparse
import statistics
import time

import torch

from kvshm.connector.vllm.weights.hashing import TensorHasher

_SHAPE = 14336, 4096  # a projection of an 8B model: 112 MiB in bfloat16


def measure(tensors, rounds):
    """The median rate in GB/s."""
    hasher, rates = TensorHasher(), []
    for _ in range(rounds):
        started_at = time.perf_counter()
        for tensor in tensors:
            hasher.digest(tensor)
        seconds = time.perf_counter() - started_at
        rates.append(sum(tensor.nbytes for tensor in tensors) / seconds / 1e9)
    return statistics.median(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    count, rounds = (1, 1) if parser.parse_args().quick else (9, 5)
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        weights = [torch.ones(_SHAPE, dtype=torch.bfloat16, device=device) for _ in range(count)]
        for layout, tensors in ("contiguous", weights), ("transposed", [w.t() for w in weights]):
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            line = f"{device:4} {layout}: {measure(tensors, rounds):5.2f} GB/s"
            if device == "cuda":
                extra_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
                line += f", with {extra_bytes >> 20} MiB of the GPU"
            print(line)


if __name__ == "__main__":
    main()
