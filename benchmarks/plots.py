"""The plots of docs/benchmarks.md. `python -m benchmarks.report --plots FOLDER` draws them."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks import engine, growth, lookup, throughput
from benchmarks.support import parts

_COLORS = {
    "kvshm, mapped": "#0072b2",
    "kvshm": "#0072b2",
    "kvshm, ring": "#56b4e9",
    "LMCache": "#d55e00",
    "ZMQ": "#e69f00",
    "flat copy, 2 threads": "#555555",
}
_BASELINE_COLOR = "#aaaaaa"
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text, which keeps the files small
    "svg.hashsalt": "kvshm",  # the same figures give the same file
}


def draw(results, folder, suffix=".svg"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (part, plot) in _PLOTS.items():
        if entry := results.get(part):
            with matplotlib.rc_context(_STYLE):
                figure = Figure(figsize=(8, 3.1), layout="constrained")
                figure.suptitle(plot(figure, entry["result"]))
                hardware = entry["hardware"]
                note = "; QUICK CHECK, NOT A RESULT" if entry["quick"] else ""
                machine = f"{hardware['cpu']}, {hardware['cores']} cores{note}"
                figure.supxlabel(machine, x=0.99, ha="right", size="small", color="#555555")
                path = folder / f"{name}{suffix}"
                figure.savefig(path, metadata={"Date": None} if suffix == ".svg" else None)
            parts.say(f"drew {path}")


def _quartile_errors(summaries, scale):
    return [
        [(s["median"] - s["p25"]) * scale for s in summaries],
        [(s["p75"] - s["median"]) * scale for s in summaries],
    ]


def _named(contender):
    return f"kvshm, {contender}" if contender in ("mapped", "ring") else contender


def _bars(axes, summaries, scale, label):
    summaries = {_named(name): summary for name, summary in summaries.items()}
    medians = [summary["median"] * scale for summary in summaries.values()]
    colors = [_COLORS.get(name, _BASELINE_COLOR) for name in summaries]
    errors = _quartile_errors(summaries.values(), scale)
    bars = axes.barh(list(summaries), medians, xerr=errors, color=colors, error_kw={"lw": 0.8})
    axes.bar_label(bars, [parts.cell(median) for median in medians], padding=3)
    axes.set_xlabel(label)
    axes.margins(x=0.15)
    axes.yaxis.set_inverted(True)


def _line(axes, label, summaries, scale, **style):
    """`summaries` is by x, which is drawn on a log scale."""
    xs = [float(x) for x in summaries]
    medians = [summary["median"] * scale for summary in summaries.values()]
    errors = _quartile_errors(summaries.values(), scale)
    axes.errorbar(xs, medians, errors, label=label, marker="o", markersize=3, **style)
    _log_ticks(axes, summaries)


def _log_ticks(axes, xs):
    axes.set_xscale("log")
    axes.set_xticks([float(x) for x in xs], [f"{int(x):,}" for x in xs])
    axes.minorticks_off()


def _legend(figure, axes):
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")


def _rates(figure, rows, x_label):
    both = figure.subplots(1, 2, sharey=True)
    for axes, way in zip(both, throughput.DIRECTIONS, strict=True):
        for name in next(iter(rows.values())):
            summaries = {x: row[name][f"{way}_bytes_per_s"] for x, row in rows.items()}
            label = _named(name)
            _line(axes, label, summaries, 1e-9, color=_COLORS.get(label, _BASELINE_COLOR))
        axes.set(title=way, xlabel=x_label)
    both[0].set(ylabel="GB/s", ylim=(0, None))
    _legend(figure, both[0])


def _headline(figure, result):
    tokens = result["headline_tokens"]
    both = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, way in zip(both, throughput.DIRECTIONS, strict=True):
        rows = result["by_tokens"][str(tokens)].items()
        _bars(axes, {name: row[f"{way}_bytes_per_s"] for name, row in rows}, 1e-9, f"{way}, GB/s")
    return f"{throughput.mib(tokens)} MiB of Llama-3.1-8B's KV in shuffled blocks, on a CPU"


def _transfer_size(figure, result):
    rows = {throughput.mib(tokens): row for tokens, row in result["by_tokens"].items()}
    _rates(figure, rows, "MiB in a transfer")
    return "Throughput by transfer size"


def _piece_size(figure, result):
    _rates(figure, result["by_piece_kib"], "KiB in a piece")
    for axes in figure.axes:
        axes.tick_params("x", labelrotation=45)
    return "Throughput by piece size"


def _clients(figure, result):
    _rates(figure, result["by_clients"], "clients at once")
    return "Total throughput by clients"


def _lookup(figure, result):
    loads = result["by_load"]
    panels = figure.subplots(1, len(loads), sharey=True)
    styles = {lookup.BARE: _BASELINE_COLOR, lookup.READY: "#0072b2", lookup.HASHING: "#009e73"}
    for axes, (load, rows) in zip(panels, loads.items(), strict=True):
        for name, color in styles.items():
            _line(axes, name, {tokens: row[name] for tokens, row in rows.items()}, 1e6, color=color)
        axes.set(title=load if load == "idle" else f"during {load} copies", yscale="log")
        axes.set_xlabel("tokens")
        axes.tick_params("x", labelrotation=45)
    panels[0].set_ylabel("microseconds")
    _legend(figure, panels[0])
    return "Lookup latency"


def _growth(figure, result):
    axes = figure.subplots()
    for name in growth.OPERATIONS:
        _line(axes, name, {count: row[name] for count, row in result["by_entries"].items()}, 1e6)
    axes.set(xlabel="entries", ylabel="microseconds", ylim=(0, None))
    _legend(figure, axes)
    return "An operation on 32 chunks, by the size of the index"


def _first_token(figure, result):
    everything, hits = figure.subplots(1, 2)
    seconds = result["first_token_s"]
    _bars(everything, seconds, 1e3, "ms")
    _bars(
        hits, {name: s for name, s in seconds.items() if name != engine.PLAIN}, 1e3, "ms, hits only"
    )
    return f"Time to first token, {result['hit_tokens']:,} tokens cached, on a CPU"


def _hit_rate(figure, result):
    axes, rows = figure.subplots(), result["by_capacity"]
    lines = {
        "optimum": ("optimum", {"color": _BASELINE_COLOR, "marker": "o"}),
        "whole": ("kvshm", {"color": _COLORS["kvshm"], "marker": "o"}),
        "lru": ("reference LRU", {"color": "black", "linestyle": ":", "marker": "+", "ms": 11}),
    }
    for way, (label, style) in lines.items():
        rates = [row[way]["hits"] / result["chunks"] for row in rows.values()]
        axes.plot(list(map(float, rows)), rates, label=label, **style)
    _log_ticks(axes, rows)
    axes.set(xlabel="capacity in chunks of 512 tokens", ylabel="hit rate", ylim=(0, None))
    _legend(figure, axes)
    return f"Replaying {result['requests']:,} requests"


_PLOTS = {
    "throughput": ("throughput", _headline),
    "transfer-size": ("throughput", _transfer_size),
    "piece-size": ("pieces", _piece_size),
    "clients": ("clients", _clients),
    "lookup": ("lookup", _lookup),
    "growth": ("growth", _growth),
    "first-token": ("engine", _first_token),
    "hit-rate": ("trace", _hit_rate),
}
