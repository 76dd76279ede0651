"""The connector's counts and timings, for vLLM's own log line and its /metrics.

They travel as a flat dict that holds only what happened: lists join, counts add up, and the latest
`connected` and `state` win.
"""

import functools
from dataclasses import dataclass
from typing import Any, get_args

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvshm.connector.vllm.guard import answering
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import EngineState

_COUNTERS = {
    "lookup_wait_seconds": "Time that the scheduler has spent on lookups.",
    "load_tokens": "Tokens loaded from kvshm.",
    "store_tokens": "Tokens newly written to kvshm.",
    "load_failures": "Loads that failed or came late, and were recomputed; one for each rank.",
    "store_failures": "Stores that failed or were given up; one for each rank.",
}
_HISTOGRAMS = {
    f"{direction}_seconds": f"From the start of a rank's {direction} until the engine saw it end."
    for direction in Direction
}
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


@dataclass
class Stats(KVConnectorStats):
    """The counts of some steps, in the form that vLLM sends between its processes."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        # A new dict with new lists, since vLLM hands the same data to each of its loggers.
        merged = self.data | other.data
        for name in (self.data.keys() & other.data.keys()) - {"connected", "state"}:
            merged[name] = self.data[name] + other.data[name]
        return Stats(merged)

    @answering(dict)
    def reduce(self) -> dict[str, int | float]:
        line: dict[str, int | float] = {}
        for name, value in sorted(self.data.items()):
            if name in _HISTOGRAMS:
                direction = name.removesuffix("_seconds")
                line[f"{direction}s"] = len(value)
                line[f"{direction}_mean_ms"] = round(1000 * sum(value) / len(value), 2)
            elif name.endswith("_seconds"):
                line[name.replace("_seconds", "_ms")] = round(1000 * value, 2)
            else:
                line[name] = value
        return {f"kvshm_{name}": value for name, value in line.items()}


class Recorder:
    """Gathers what happens in one process between two steps."""

    def __init__(self, counts_tokens: bool = True) -> None:
        """Every rank moves the same tokens, so only one of them counts them."""
        self._counts_tokens = counts_tokens
        self._condition: object = None
        self._data: dict[str, Any] = {}

    def transfer(self, direction: Direction, tokens: int | None, seconds: float) -> None:
        """`tokens` is None for one that failed."""
        if tokens is None:
            self._add(f"{direction}_failures", 1)
        elif tokens:
            self._data.setdefault(f"{direction}_seconds", []).append(seconds)
            if self._counts_tokens:
                self._add(f"{direction}_tokens", tokens)

    def waited_for_lookup(self, seconds: float) -> None:
        self._add("lookup_wait_seconds", seconds)

    def condition(self, state: EngineState, connected: bool) -> None:
        """Note the engine's state, if it has changed."""
        if self._condition != (state, connected):
            self._condition = state, connected
            self._data |= {"state": state if connected else "uncached", "connected": int(connected)}

    def take(self) -> Stats | None:
        """None for a quiet step, which then costs vLLM nothing to send."""
        if not self._data:
            return None
        data, self._data = self._data, {}
        return Stats(data)

    def _add(self, name: str, amount: float) -> None:
        self._data[name] = self._data.get(name, 0) + amount


class Metrics(KVConnectorPromMetrics):
    """The `vllm:kvshm_*` series of vLLM's own /metrics."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recorders: dict[tuple[int, str], Any] = {}
        for name, meaning in _COUNTERS.items():
            self._add(name, meaning, self._counter_cls, "inc")
        for name, meaning in _HISTOGRAMS.items():
            self._add(name, meaning, self._histogram_cls, "observe", buckets=_BUCKETS_S)
        meaning = "Whether the kvshm server was answering at the engine's last step."
        self._add("connected", meaning, self._gauge_cls, "set", multiprocess_mode="mostrecent")
        gauge = self._gauge_cls(
            name="vllm:kvshm_state",
            documentation="1 for the engine's state at its last step, and 0 for the others.",
            labelnames=[*self._labelnames, "state"],
            multiprocess_mode="mostrecent",
        )
        for engine, labels in self.per_engine_labelvalues.items():
            by_state = {state: gauge.labels(*labels, state) for state in get_args(EngineState)}
            self._recorders[engine, "state"] = functools.partial(_set_state, by_state)

    @answering()
    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for value in values if name in _HISTOGRAMS else (values,):
                self._recorders[engine_idx, name](value)

    def _add(self, name: str, meaning: str, kind: Any, verb: str, **options: Any) -> None:
        metric = kind(
            name=f"vllm:kvshm_{name}", documentation=meaning, labelnames=self._labelnames, **options
        )
        for engine, labels in self.per_engine_labelvalues.items():
            self._recorders[engine, name] = getattr(metric.labels(*labels), verb)


def _set_state(gauges: dict[str, Any], current: str) -> None:
    for state, gauge in gauges.items():
        gauge.set(state == current)
