"""`kvshm status` and `kvshm clear`."""

import datetime
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from typer import Option

from kvshm.shm_layout.errors import Error
from kvshm.transport.client.session import Session, ask_once
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.address import DEFAULT_URL, Address

Url = Annotated[str, Option(envvar="KVSHM_URL", help="The server's address.")]

_OF_FILES = "weights", "draft", "load_format", "ignore_patterns", "model_loader_extra_config"
_CLEAR_TIMEOUT_S = 24 * 3600  # L2 may be vast, and a session notices the server's death at once


def status(
    url: Url = DEFAULT_URL, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
) -> None:
    """Show what was loaded, why the rest missed, who fills the pool, and each engine's state."""
    address = Address.parse(url)
    report = ask_once(address, messages.Status(), messages.Report).status
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print(f"kvshm {printable(report['release'])} at {address.url}\n")
    _print_table((), _summary(report))
    if report["transfers"]:
        print()
        header: Sequence[str] = "ROUTE", "DIRECTION", "TRANSFERS", "BYTES", "MEAN TIME"
        _print_table(header, map(_traffic, report["transfers"]))
    if report["models"]:
        print()
        _print_table(("MODEL", "NAMESPACE", "CHUNKS", "SIZE"), map(_model, report["models"]))
    if report["engines"]:
        print()
        header = "MODEL", "SERVED AS", "ENGINE", "PROCESS", "STATE", "NOTE"
        _print_table(header, map(_engine, report["engines"]))
    if report["client_details"]:
        print()
        _print_table(("MODEL", "RANK", "ROUTE", "HIT RATE"), map(_client, report["client_details"]))


def clear(
    url: Url = DEFAULT_URL,
    model: Annotated[
        str | None,
        Option(metavar="LABEL", help="Only this model: its label in `status`, or its served name."),
    ] = None,
    l2: Annotated[bool, Option("--l2", help="Delete the entries from L2 too.")] = False,
) -> None:
    """Empty the cache, or one model's part of it. Transfers under way end safely."""
    from kvshm.connector.attach import label

    session = Session(Address.parse(url), _CLEAR_TIMEOUT_S)
    try:
        done = session.call(messages.Clear(model and label(model), l2), messages.Done)
    finally:
        session.end(Error("the command is over"))
    from_l2 = f", and {done.l2_chunks} from L2" if l2 else ""
    print(f"cleared {done.chunks} chunks{from_l2}")


def engine_note(row: dict[str, Any]) -> str:
    """Why an engine shares less than it could, if it does."""
    settings = ", ".join(
        "{setting} ({value} here, {other_value} there)".format(**each)
        for each in row["differences"]
    )
    apart = settings and f"it shares nothing with another engine of this model, by {settings}"
    return "; ".join(filter(None, (row["reason"], apart, _remedy(row["differences"]))))


def _remedy(differences: list[dict[str, str]]) -> str:
    """Engines that differ only in their files, or in how they read them, may have equal weights."""
    values = [each[side] for each in differences for side in ("value", "other_value")]
    by_content = sum(value.startswith("content-") for value in values) == 2
    if differences and not by_content and all(x["setting"] in _OF_FILES for x in differences):
        return "if their weights are the same, set kvshm.weights to content in both"
    return ""


def turned_away_note(attempts: int) -> str:
    return (
        f"{attempts:,} attempts to connect by clients of another release; "
        "install the server's release of kvshm in them"
    )


def engine_process(row: dict[str, Any]) -> str:
    return f"{row['pid']} on {row['host']}" if row["pid"] else "-"


def size(size_bytes: float) -> str:
    for unit, shift in ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size_bytes >= 1 << shift:
            return f"{size_bytes / (1 << shift):.4g} {unit}"
    return f"{size_bytes:.0f} B"


def printable(text: object) -> str:
    """Clients choose their names, and a terminal would obey the control characters in one."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _summary(report: dict[str, Any]) -> Iterable[tuple[str, str]]:
    capacity, used = report["capacity_bytes"], report["used_bytes"]
    yield "Loaded", f"{report['loaded_tokens_total']:,} tokens"
    if saved_s := report["saved_seconds_total"]:
        l2_s = report.get("l2_saved_seconds_total")
        from_l2 = "" if l2_s is None else f", {_seconds(l2_s)} of it from L2"
        yield "Time saved", f"about {_seconds(saved_s)} of prefill{from_l2}"
    yield "Hit rate", _hit_rate(report["hit_tokens_total"], report["lookup_tokens_total"])
    missed = [f"{count:,} {why}" for why, count in report["missed_tokens"].items() if count]
    if missed:
        yield "Missed tokens", ", ".join(missed)
    if asked := report["lookup_tokens_total"]:
        yield "Pool size", _what_memory_buys(report["hit_rate_by_size"], asked, capacity)
    if uncached := report["uncached_requests"]:
        yield "Uncached requests", ", ".join(f"{count:,} {why}" for why, count in uncached.items())
    yield "L1", f"{size(used)} of {size(capacity)} used ({_share(used, capacity)})"
    if retained := report["retained_bytes"]:
        yield "Retained", f"{size(retained)} ({_share(retained, capacity)} of L1)"
    if report["ready_bytes"] < capacity:
        yield "Reserved", f"{size(report['ready_bytes'])} so far"
    if report["pinning_failure"]:
        yield "Pinned", f"{size(report['pinned_bytes'])}, then {report['pinning_failure']}"
    elif report["pinned_bytes"]:
        yield "Pinned", size(report["pinned_bytes"])
    yield "Chunk size", f"{report['chunk_size']} tokens"
    yield "Chunks", f"{report['chunks']:,} cached, {report['leased_chunks']:,} leased"
    totals = (f"{report[f'{w}_chunks_total']:,} {w}" for w in ("stored", "evicted", "refused"))
    yield "Since start", ", ".join(totals)
    if "l2_healthy" in report:
        counts = ("written", "fetched", "dropped")
        moved = ", ".join(f"{report[f'l2_{w}_chunks_total']:,} {w}" for w in counts)
        health = "healthy" if report["l2_healthy"] else "failing (see the server's log)"
        yield "L2", f"{report['l2']} is {health}; chunks: {moved}"
    yield "Clients", str(report["clients"])
    if attempts := report["turned_away_clients_total"]:
        yield "Turned away", turned_away_note(attempts)
    yield "Eviction", report["eviction_policy"]
    if report["keep_l1"]:
        yield "Kept as", report["keep_l1"]
    yield "Uptime", str(datetime.timedelta(seconds=int(report["uptime_seconds"])))


def _what_memory_buys(curve: list[dict[str, Any]], asked_tokens: int, capacity_bytes: int) -> str:
    """It goes by what would be loaded, since a hit that vLLM's own cache has too buys nothing."""
    points = [(row["size_bytes"], _share(row["loaded_tokens"], asked_tokens)) for row in curve]
    shown = [points[0]] + [
        point
        for earlier, point in itertools.pairwise(points)
        if point[0] <= capacity_bytes or point[1] != earlier[1]
    ]
    parts = [f"{rate} with {size(size_bytes)}" for size_bytes, rate in shown]
    if shown[-1] != points[-1]:
        parts.append(f"and no more with {size(points[-1][0])}")
    return f"engines would have loaded {', '.join(parts)}"


def _model(row: dict[str, Any]) -> Sequence[object]:
    return row["label"], row["namespace"][-8:], f"{row['chunks']:,}", size(row["used_bytes"])


def _engine(row: dict[str, Any]) -> Sequence[object]:
    names = row["label"], row["served_name"] or "-", row["engine"], engine_process(row)
    return *names, row["state"], engine_note(row)


def _traffic(row: dict[str, Any]) -> Sequence[object]:
    mean = f"{1000 * row['seconds'] / max(1, row['count']):.2f} ms"
    return row["route"], row["direction"], f"{row['count']:,}", size(row["bytes"]), mean


def _client(row: dict[str, Any]) -> Sequence[object]:
    hit_rate = _hit_rate(row["hit_tokens"], row["lookup_tokens"])
    return row["label"], row["rank"], row["route"], hit_rate


def _hit_rate(hit: int, asked: int) -> str:
    return f"{_share(hit, asked)} of {asked:,} tokens" if asked else "no lookups yet"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _share(part: int, whole: int) -> str:
    return f"{part / max(1, whole):.1%}"


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One plain line a row, never wrapped or cut, so that `grep` finds a name whole."""
    from rich.cells import cell_len, set_cell_size

    lines = [[printable(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())
