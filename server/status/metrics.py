"""The status report, in Prometheus's text format."""

import collections
from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector, CollectorRegistry

from kvshm.server.status.miss_analysis import MULTIPLES, REASONS
from kvshm.server.status.models import OTHERS
from kvshm.transport.protocol.messages import EngineState, UncachedReason

MAX_MODEL_LABELS = 32

# Each is the status field of the same name.
_HELP = {
    "uptime_seconds": "Time since the server started.",
    "capacity_bytes": "Size of L1.",
    "ready_bytes": "Part of L1 whose pages are reserved.",
    "pinned_bytes": "Part of L1 that is page-locked for DMA.",
    "used_bytes": "Part of L1 that holds chunks or is reserved for them.",
    "retained_bytes": "Part of L1 that holds retained prompts.",
    "chunks": "Chunks in L1.",
    "leased_chunks": "Chunks that a copy or a view keeps from eviction.",
    "clients": "Clients that have registered tensors.",
    "turned_away_clients_total": "Attempts to connect by clients of another protocol.",
    "stored_chunks_total": "Chunks that clients have written.",
    "evicted_chunks_total": "Chunks evicted to make room.",
    "refused_chunks_total": "Chunks that a store offered and that did not fit.",
    "lookup_tokens_total": "Tokens looked up, in whole chunks.",
    "hit_tokens_total": "Tokens that lookups found.",
    "loaded_tokens_total": "Tokens copied out or viewed, once for all ranks.",
    "saved_seconds_total": "Estimated prefill time that loads have spared, less their own time.",
    "l2_saved_seconds_total": "The part of the time saved that came from L2.",
    "l2_healthy": "0 while reading or writing L2 is failing.",
    "l2_used_bytes": "Size of the objects in an L2 directory.",
    "l2_queued_chunks": "Chunks that wait to be written to L2.",
    "l2_written_chunks_total": "Chunks written to L2.",
    "l2_dropped_chunks_total": "Chunks left out of L2: it was behind, full or failing.",
    "l2_fetched_chunks_total": "Chunks brought from L2 into L1.",
    "l2_bad_objects_total": "L2 objects that were damaged, foreign or of an unknown version.",
    "l2_errors_total": "L2 operations that failed or missed their deadline.",
}


class _Report(Collector):
    """Presents one status to Prometheus's client library."""

    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, text in _HELP.items():
            if name in status:
                yield _kind(name)(f"kvshm_{name}", text, value=status[name])
        for name, text, reasons in (
            ("missed_tokens", "Tokens not found.", REASONS),
            ("uncached_requests", "Requests that ran uncached.", get_args(UncachedReason)),
        ):
            yield _by("reason", f"{name}_total", text, dict.fromkeys(reasons, 0) | status[name])
        yield from _sizes(status["hit_rate_by_size"])
        yield from _models(status["models"])
        yield from _engines(status["engines"])
        yield from _transfers(status["transfers"])


def render(status: dict[str, Any]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Report(status))
    return generate_latest(registry)


def _sizes(rows: list[dict[str, Any]]) -> Iterator[Metric]:
    for name, field, text in (
        ("hit_rate_by_size", "hit_rate", "LRU's hit rate since the start"),
        ("hit_tokens_by_size_total", "hit_tokens", "Tokens that LRU would have hit"),
        ("loaded_tokens_by_size_total", "loaded_tokens", "Tokens that engines would have loaded"),
    ):
        values = {str(times): row[field] for times, row in zip(MULTIPLES, rows, strict=True)}
        yield _by("times", name, f"{text}, in a pool so many times this one.", values)


def _models(rows: list[dict[str, Any]]) -> Iterator[Metric]:
    sizes: collections.Counter[str] = collections.Counter()
    for row in rows:
        sizes[row["label"]] += row["used_bytes"]
    named = dict(sizes.most_common(MAX_MODEL_LABELS))
    for field, text in ("chunks", "A model's chunks in L1."), ("used_bytes", "Its part of L1."):
        values: collections.Counter[str] = collections.Counter()
        for row in rows:
            values[row["label"] if row["label"] in named else OTHERS] += row[field]
        yield _by("model", f"model_{field}", text, values)


def _engines(rows: list[dict[str, Any]]) -> Iterator[Metric]:
    states = [row["state"] for row in rows]
    counts = {state: states.count(state) for state in get_args(EngineState)}
    yield _by("state", "engines", "Connected engines.", counts)
    text = "Engines whose settings keep them from sharing with another of their model."
    yield GaugeMetricFamily("kvshm_engines_apart", text, sum(bool(r["differences"]) for r in rows))


def _transfers(rows: list[dict[str, Any]]) -> Iterator[Metric]:
    labels = ["route", "direction"]
    moved = CounterMetricFamily("kvshm_transfer_bytes", "Payload moved.", labels=labels)
    took = HistogramMetricFamily(
        "kvshm_transfer_duration_seconds", "From a lease to its end.", labels=labels
    )
    for row in rows:
        values = [row[label] for label in labels]
        moved.add_metric(values, row["bytes"])
        took.add_metric(values, [*row["buckets"].items(), ("+Inf", row["count"])], row["seconds"])
    yield from (moved, took)


def _by(label: str, name: str, text: str, values: dict[str, Any]) -> Metric:
    """A metric with one label, and a sample for each of `values`."""
    family = _kind(name)(f"kvshm_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _kind(name: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
