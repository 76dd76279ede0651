"""The `kvshm` command, which also prints the length of each pause of Python's collector."""

import gc
import os
import time

PREFIX = "collector pause: "


class _Watch:
    def __call__(self, phase, info):
        if phase == "start":
            self._start = time.perf_counter()
        else:
            # Not `print`: a collection can begin inside another write to the same stream.
            os.write(1, f"{PREFIX}{time.perf_counter() - self._start}\n".encode())


def pauses(log):
    return [float(line[len(PREFIX) :]) for line in log.splitlines() if line.startswith(PREFIX)]


if __name__ == "__main__":
    from kvshm._cli import main

    gc.callbacks.append(_Watch())
    main()
