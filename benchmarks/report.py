"""Print saved results as Markdown, and draw their plots."""

import argparse
import sys
from pathlib import Path

from benchmarks import (
    agent_loop,
    clients,
    engine,
    growth,
    idle,
    keep,
    late_stores,
    lookup,
    outage,
    pauses,
    pieces,
    pools,
    resize,
    serving,
    throughput,
    trace,
)
from benchmarks.support import parts

PARTS = {
    part.__name__.removeprefix("benchmarks."): part
    for part in (
        throughput,
        pieces,
        clients,
        lookup,
        growth,
        pauses,
        pools,
        keep,
        resize,
        idle,
        engine,
        serving,
        outage,
        trace,
        late_stores,
        agent_loop,
    )
}


def markdown(results):
    measured = {name: results[name]["result"] for name in PARTS if name in results}
    targets = [t for name, result in measured.items() for t in PARTS[name].targets(result)]
    tables = [t for name, result in measured.items() for t in PARTS[name].tables(result)]
    sections = [t.markdown() for t in (_runs(results), parts.targets_table(targets), *tables)]
    sections += (
        f"### benchmarks/{name}.py\n\n```\n{entry['result']['output'].rstrip()}\n```\n"
        for name, entry in results.items()
        if name not in PARTS
    )
    return "\n".join(sections)


def _runs(results):
    rows = []
    for name in dict.fromkeys([*PARTS, *results]):
        if not (entry := results.get(name)):
            rows.append([name, "not run", None, None, None])
            continue
        hardware = entry["hardware"]
        machine = f"{hardware['cpu']}, {hardware['cores']} cores"
        sizes = "quick: a check only" if entry["quick"] else "full"
        rows.append([name, sizes, machine, hardware["load_average"], entry["seconds"]])
    return parts.Table("Runs", ["Part", "Sizes", "Machine", "Load before", "Seconds"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=parts.RESULTS)
    parser.add_argument(
        "--plots", type=Path, metavar="FOLDER", help="where to draw, as in docs/plots"
    )
    options = parser.parse_args()
    if not (results := parts.load(options.results)):
        sys.exit(f"{options.results} has no results; run `make bench` first")
    print(markdown(results))
    if options.plots:
        sys.path.append(
            str(Path(sys.prefix) / "extras/plots")
        )  # where `make bench` puts matplotlib
        from benchmarks import plots

        plots.draw(results, options.plots)


if __name__ == "__main__":
    main()
