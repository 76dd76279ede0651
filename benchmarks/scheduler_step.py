"""The connector's time in a step of vLLM's scheduler: 256 long prompts and a stopped server.

The scheduler, the connector and the server are real, and there is no model. Each round stops the
server (SIGSTOP), adds the prompts at once, and steps until well after their lookups have expired.
"""

import argparse
import collections
import contextlib
import importlib.util
import logging
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from kvshm._bench.figures import hardware
from tests.support.servers import ServerProcess, wait_until

PROMPTS = 256
PROMPT_TOKENS = 32_768
TARGET_MS = 2.0
_ROUND_S = 0.6
_ALL_WAITING = f"A step that asks about all {PROMPTS}"
_LOOKUP = "get_num_new_matched_tokens"
_STEP_HOOKS = (
    *(_LOOKUP, "update_state_after_alloc", "build_connector_meta", "update_connector_output"),
    *("has_pending_block_frees", "has_pending_push_work", "get_kv_connector_stats"),
)


class _Engine:
    def __init__(self, port, prompt_tokens):
        from tests.simulation import configs, engine

        config = configs.make_config(
            max_tokens=2 * prompt_tokens, step_tokens=8192, settings={"kvshm.port": port}
        )
        layers = {"layers.0": configs.Layer(block_tokens=16)}
        (cache_config,) = planned = configs.plan_caches(config, [layers], spare_blocks=20_000)
        self.scheduler = configs.make_scheduler(config, planned)
        self._worker = engine.make_worker(config, cache_config)
        self._worker.register_kv_caches(configs.allocate(config, cache_config))
        self._make_request, self._report = configs.make_request, engine.report
        self.seconds, self.calls = collections.Counter(), collections.Counter()
        for name in (*_STEP_HOOKS, "on_new_request"):
            setattr(self.scheduler.connector, name, self._timed(name))

    def request(self, name, tokens):
        return self._make_request(self.scheduler, name, tokens)

    def step(self):
        """Return the connector's seconds, and how many requests it was asked about."""
        self.seconds.clear()
        self.calls.clear()
        self.scheduler.has_requests()
        output = self.scheduler.schedule()
        self._worker.bind_connector_metadata(output.kv_connector_metadata)
        self._worker.start_load_kv(None)
        self._worker.wait_for_save()
        requests = map(self.scheduler.requests.get, output.num_scheduled_tokens)
        sampled = [[1] * (each.num_computed_tokens >= each.num_tokens) for each in requests]
        self.scheduler.update_from_output(output, self._report(self._worker, output, sampled))
        return self.seconds.total(), self.calls[_LOOKUP]

    def drain(self):
        wait_until(lambda: self.step() and not self.scheduler.has_requests())

    def close(self):
        self._worker.shutdown()
        self.scheduler.shutdown()

    def _timed(self, name):
        hook = getattr(self.scheduler.connector, name)

        def timed(*arguments):
            start = time.perf_counter()
            result = hook(*arguments)
            self.seconds[name] += time.perf_counter() - start
            self.calls[name] += 1
            return result

        return timed


def measure(rounds, prompt_tokens):
    samples = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(contextlib.closing(ServerProcess(folder / "server.log")))
        engine = stack.enter_context(contextlib.closing(_Engine(server.port, prompt_tokens)))
        for number in range(rounds):
            names = [f"{number}.{index}" for index in range(PROMPTS)]
            requests = [
                engine.request(name, [number, index] + [7] * (prompt_tokens - 2))
                for index, name in enumerate(names)
            ]
            _await_a_store(engine, server, number)
            server.pause()
            for request in requests:
                engine.seconds.clear()
                engine.scheduler.add_request(request)
                samples["A request's arrival, outside any step"].append(engine.seconds.total())
            end = time.monotonic() + _ROUND_S
            while time.monotonic() < end:
                seconds, asked = engine.step()
                samples[_ALL_WAITING if asked == PROMPTS else "A later step"].append(seconds)
            server.resume()
            engine.scheduler.finish_requests(names, type(requests[0].status).FINISHED_ABORTED)
            engine.drain()
    return samples


def _await_a_store(engine, server, number):
    """So that the round starts with a connector that takes its server to be well."""
    server.clear()

    def stores():
        engine.scheduler.add_request(engine.request(f"warm-{time.monotonic()}", [number] * 300))
        engine.drain()
        return server.status()["chunks"]

    wait_until(stores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes: a check, not a result")
    rounds, prompt_tokens = (1, 2048) if parser.parse_args().quick else (5, PROMPT_TOKENS)
    if not importlib.util.find_spec("vllm"):
        parser.exit(parts.SKIPPED_STATUS, "it needs vLLM; run `make .venv/.vllm`\n")
    logging.getLogger("vllm").setLevel(logging.ERROR)  # its notices would enter the report
    samples = measure(rounds, prompt_tokens)
    if not samples[_ALL_WAITING]:
        raise SystemExit("the lookups expired before the first step; run it on a quiet machine")
    milliseconds = {name: 1e3 * np.percentile(s, [50, 99, 100]) for name, s in samples.items()}
    rows = [[name, len(samples[name]), *map(float, row)] for name, row in milliseconds.items()]
    title = f"The connector's time, {prompt_tokens:,}-token prompts, on {hardware()['cpu']}, ms"
    print(Table(title, ["When", "Samples", "p50", "p99", "Longest"], rows).markdown())
    worst_ms = float(max(row[1] for name, row in milliseconds.items() if "arrival" not in name))
    target = Target("Scheduler step with the server stopped, p99, ms", worst_ms, "under", TARGET_MS)
    print(parts.targets_table([target]).markdown())


if __name__ == "__main__":
    main()
