"""The status report, in Prometheus's text format."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector, CollectorRegistry

# Each is the status field of the same name.
_HELP = {
    "capacity_bytes": "Size of L1.",
    "ready_bytes": "Part of L1 whose pages are reserved.",
    "pinned_bytes": "Part of L1 that is page-locked for DMA.",
    "used_bytes": "Part of L1 that holds chunks or is reserved for them.",
    "chunks": "Chunks in L1.",
    "leased_chunks": "Chunks that a copy or a view keeps from eviction.",
    "clients": "Clients that have registered tensors.",
    "stored_chunks_total": "Chunks that clients have written.",
    "evicted_chunks_total": "Chunks evicted to make room.",
    "refused_chunks_total": "Chunks that a store offered and that did not fit.",
    "lookup_tokens_total": "Tokens looked up, in whole chunks.",
    "hit_tokens_total": "Tokens that lookups found.",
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
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        for name, text in _HELP.items():
            if name in self._status:
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                yield family(f"kvshm_{name}", text, value=self._status[name])
        labels = ["route", "direction"]
        moved = CounterMetricFamily("kvshm_transfer_bytes", "Payload moved.", labels=labels)
        took = SummaryMetricFamily(
            "kvshm_transfer_duration_seconds", "From a lease to its end.", labels=labels
        )
        for row in self._status["transfers"]:
            values = [row[label] for label in labels]
            moved.add_metric(values, row["bytes"])
            took.add_metric(values, row["count"], row["seconds"])
        yield from (moved, took)


def render(status: dict[str, Any]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Report(status))
    return generate_latest(registry)
