"""What the parts share: their options, the file of results, and tables and targets to print.

A part is a module with `measure(options)`, which returns plain data, and `tables(result)` and
`targets(result)`, which read it. Both sides of a ratio always come from one run of one part.
"""

import argparse
import json
import operator
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.remote import ROOT
from kvshm._bench import figures

RESULTS = ROOT / "build/benchmarks.json"
SKIPPED_STATUS = 77
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Skipped(Exception):
    """This part cannot run here. The message says what it needs."""


class Table(NamedTuple):
    title: str
    header: list
    rows: list

    def markdown(self):
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        lines = ("| " + " | ".join(map(cell, row)) + " |" for row in rows)
        return "\n".join([f"### {self.title}", "", *lines, ""])


class Target(NamedTuple):
    measure: str
    value: float | None  # None where what it needs could not run
    relation: str
    limit: float

    @property
    def verdict(self):
        if self.value is None:
            return "not run"
        return "met" if _RELATIONS[self.relation](self.value, self.limit) else "missed"


def targets_table(targets):
    rows = [[t.measure, t.value, f"{t.relation} {t.limit:g}", t.verdict] for t in targets]
    return Table("Targets", ["Measure", "Result", "Target", "Verdict"], rows)


def ratio(summary, baseline):
    return summary["median"] / baseline["median"] if summary and baseline else None


def take_turns(turns, rounds, warm_rounds=0):
    """Run each in every round, so that a change in the machine's mood meets all alike."""
    samples = {name: [] for name in turns}
    names = list(turns)
    for number in range(-warm_rounds, rounds):
        for name in names if number % 2 else reversed(names):
            sample = turns[name]()
            if number >= 0:
                samples[name].append(sample)
    return samples


def summarize_fields(samples):
    return {name: figures.summarize([sample[name] for sample in samples]) for name in samples[0]}


def say(message):
    print(message, file=sys.stderr, flush=True)


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--results", type=Path, default=RESULTS, help="the JSON to merge into")
    options.add_argument("--quick", action="store_true", help="small sizes: a check, not a result")
    options.add_argument("--trace", type=Path, help="a Mooncake request trace, in JSON lines")
    options.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model for real vLLM"
    )
    return options


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def forget(names, path):
    _save({name: entry for name, entry in load(path).items() if name not in names}, path)


def record(name, measure, options):
    """Run a part and put it in place of its earlier result. A skipped one leaves that as it is."""
    say(f"==> {name}")
    entry = {"hardware": figures.hardware(), "quick": options.quick}
    start = time.monotonic()
    entry["result"] = measure(options)
    entry["seconds"] = round(time.monotonic() - start, 1)
    _save(load(options.results) | {name: entry}, options.results)
    say(f"    {name} took {entry['seconds']} s")
    return entry["result"]


def main():
    """Run the part that is `__main__`."""
    part = sys.modules["__main__"]
    options = parser(part.__doc__).parse_args()
    try:
        result = record(Path(part.__file__).stem, part.measure, options)
    except Skipped as reason:
        say(f"    skipped: {reason}")
        sys.exit(SKIPPED_STATUS)
    for table in [*part.tables(result), targets_table(part.targets(result))]:
        if table.rows:
            print(table.markdown())


def _save(results, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def cell(value):
    if isinstance(value, float):
        return figures.digits(value)
    return "n/a" if value is None else str(value)
