"""Random plans through a build of the C copier: `copier_workout LIBRARY [overrun]`.

Each piece is an allocation of its own, so that AddressSanitizer sees a step past either end.
"""

import array
import ctypes
import importlib.util
import random
import sys

SIZES = [0, 1, 63, 64, 65, 511, 512, 513, 575, 576, 4096, 16_383, 16_384, 16_447, 65_537]
SIZES += [(1 << 20) - 1, (1 << 20) + 1, 9 << 20]


def main(library, overrun=None):
    spec = importlib.util.spec_from_file_location("_copier", library)
    copier = importlib.util.module_from_spec(spec)
    libc, chance = ctypes.CDLL(None), random.Random(0)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    noise, blocks = chance.randbytes(10 << 20), []

    def place(contents):
        padding = chance.choice([0, chance.randrange(64)])
        blocks.append(libc.malloc(padding + len(contents)))
        ctypes.memmove(blocks[-1], bytes(padding) + contents, padding + len(contents))
        return blocks[-1] + padding

    for turn in range(150):
        sizes = [
            chance.choice([*SIZES, chance.randrange(3000)]) for _ in range(chance.randrange(12))
        ]
        contents = [noise[(start := chance.randrange(999)) : start + size] for size in sizes]
        sources, targets = [place(c) for c in contents], [place(bytes(size)) for size in sizes]
        lengths = [size + bool(overrun) for size in sizes]
        columns = (array.array("q", column) for column in (targets, sources, lengths))
        copier.start(turn // 40)
        plan = list(columns)
        halves = [[column[n::2] for column in plan] for n in (0, 1)]
        copier.submit(*plan, True)  # dropped at once
        for job in [copier.submit(*half, turn % 3) for half in halves][:: chance.choice([1, -1])]:
            copier.wait(job)
        assert list(map(ctypes.string_at, targets, sizes)) == contents
        while blocks:
            libc.free(blocks.pop())
    print("all pieces arrived")


if __name__ == "__main__":
    main(*sys.argv[1:])
