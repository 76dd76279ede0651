"""Run seeds, and print the command that replays each one that fails."""

import argparse
import collections
import gc
import logging
import os
import sys
import traceback


def run_seeds(seeds):
    """Return what happened, summed over the seeds, and the commands that replay the failures."""
    from tests.simulation.scenario import Scenario  # isort: skip (it sets vLLM's environment)
    from tests.simulation.connector import Unplanted

    seen, replays = collections.Counter(), []
    gc.freeze()  # collections would walk all of vLLM's modules
    logging.disable(logging.WARNING)
    for seed in seeds:
        try:
            seen += Scenario(seed).run()
        except (Exception, Unplanted):
            path = f"PYTHONPATH={path} " if (path := os.environ.get("PYTHONPATH")) else ""
            replays.append(f"{path}{sys.executable} -m tests.simulation --first {seed} --count 1")
            print(f"{traceback.format_exc(limit=-4)}seed {seed} failed: {replays[-1]}", flush=True)
            if len(replays) == 5:
                break
        seen["seeds"] += 1
    logging.disable(logging.NOTSET)
    return seen, replays


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # vLLM frees blocks in the order of its sets
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    seen, replays = run_seeds(range(arguments.first, arguments.first + arguments.count))
    print(*(f"{count:8} {event}" for event, count in sorted((+seen).items())), sep="\n")
    sys.exit(bool(replays))
