"""What each fault of the server costs a real vLLM engine: added delay, and time to resume.

The model is tiny, so that a stall stands out from the compute. One request follows another.
"""

import contextlib
import importlib.util
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from tests.engine import inside, outages
from tests.engine.harness import Host, same_output
from tests.engine.models import write_model
from tests.support.servers import ServerProcess


def measure(options):
    if not importlib.util.find_spec("vllm"):
        raise parts.Skipped("it needs vLLM's CPU build, which `make test` installs")
    faults = ["quick restart"] if options.quick else outages.FAULTS
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        model = host.run(write_model, "llama", Path(folder, "llama"))
        with host.start(model) as uncached:
            expected = [uncached.ask(tokens) for tokens in outages.PROMPTS]
            recompute_s = statistics.median(_latency_s(uncached) for _ in range(15))
        result = {"recompute_s": recompute_s, "faults": {}}
        for fault in faults:
            parts.say(f"    {fault}")
            with (
                contextlib.closing(ServerProcess(Path(folder, "server.log"))) as server,
                outages.start_engine(fault, server, host, model) as engine,
            ):
                outage = outages.inflict(fault, server, engine)  # raises if a request fails
            result["faults"][fault] = _summarize(outage, expected, recompute_s)
    return result


def _latency_s(engine):
    started = time.monotonic()
    engine.call(inside.generate, outages.PROMPTS[:1])
    return time.monotonic() - started


def _summarize(outage, expected, recompute_s):
    met = [served for served in outage.served if served.ended > outage.began]
    delays_s = [served.ended - served.started - recompute_s for served in met]
    return {
        "requests": len(met),
        "wrong_outputs": sum(not same_output(s.reply, expected[s.number]) for s in outage.served),
        "median_delay_s": statistics.median(delays_s),
        "worst_delay_s": max(delays_s),
        "down_s": outage.server_ready - outage.began,
        # After a restart this includes computing and storing the prompt that then hits.
        "resume_s": outage.first_hit.ended - outage.server_ready,
    }


def tables(result):
    header = ["Fault", "Down, s", "Requests", "Wrong outputs"]
    header += ["Median added delay, s", "Worst added delay, s", "From ready to first hit, s"]
    fields = ["down_s", "requests", "wrong_outputs", "median_delay_s", "worst_delay_s", "resume_s"]
    rows = [[fault, *(row[name] for name in fields)] for fault, row in result["faults"].items()]
    title = f"Outages under real vLLM (a request with no cache takes {result['recompute_s']:.3f} s)"
    return [Table(title, header, rows)]


def targets(result):
    def worst(name):
        return max(row[name] for row in result["faults"].values())

    return [
        Target("Wrong outputs in any one outage", worst("wrong_outputs"), "at most", 0),
        Target("Worst delay that an outage adds, s", worst("worst_delay_s"), "at most", 1),
        Target("Longest time from server ready to a hit, s", worst("resume_s"), "at most", 2),
    ]


if __name__ == "__main__":
    parts.main()
