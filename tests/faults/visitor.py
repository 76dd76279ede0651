"""A client to run in a sandbox: `visitor URL STEP...`. It does without torch, to start quickly.

mapped, ring   register a client on that route, then store and load through it
as:UID:GID     become another user
wait           stay until killed
"""

import os
import secrets
import signal
import sys
from encodings import idna  # noqa: F401 (another user may be unable to read the library later)
from types import SimpleNamespace

import numpy as np

import kvshm
from kvshm import connect


def as_tensor(array):
    address = array.ctypes.data
    return SimpleNamespace(
        device=SimpleNamespace(type="cpu"),
        dtype=array.dtype,
        shape=array.shape,
        stride=lambda: array.strides,
        element_size=lambda: 1,
        data_ptr=lambda: address,
        untyped_storage=lambda: SimpleNamespace(data_ptr=lambda: address, array=array),
    )


def round_trip(url, route):
    contents = secrets.token_bytes(1 << 20)
    kv = np.frombuffer(bytearray(contents), np.uint8).reshape(16, -1)
    tokens = [secrets.randbits(30)] * 256
    client = connect(url, transport=route)
    client.register([as_tensor(kv)])
    assert client.store(tokens, range(16)).result(60) == 256
    kv[:] = 0
    assert client.retrieve(tokens, range(16)).result(60) == 256
    assert kv.tobytes() == contents
    return client


def main(url, *steps):
    clients = []
    for step in steps:
        if step.startswith("as:"):
            user, group = map(int, step.split(":")[1:])
            os.setgroups([])
            os.setgid(group)
            os.setuid(user)
        elif step == "wait":
            signal.pause()
        else:
            clients.append(round_trip(url, step))
            print(step, "works", flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except kvshm.Error as error:
        sys.exit(str(error))
