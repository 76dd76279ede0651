"""A worker to be killed: `python -m tests.cuda.worker URL`.

It registers on cuda_ipc and prints a line, then queues a store for each line that it reads.
"""

import sys

import kvshm
from tests.cuda.helpers import CUDA_IPC

if __name__ == "__main__":
    kv = CUDA_IPC.kv()
    with kvshm.connect(sys.argv[1], "worker", "cuda_ipc") as client:
        client.register(kv.tensors)
        print("registered", flush=True)
        for _ in sys.stdin:
            client.store(range(256), range(16))
