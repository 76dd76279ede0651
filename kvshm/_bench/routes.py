"""Every route that this machine has, in turns with its flat copy, through a server of our own."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from kvshm._bench import figures
from kvshm._bench.flat import FlatCopy, FlatDma
from kvshm._bench.geometry import Geometry
from kvshm._bench.workload import PagedKV, round_trip
from kvshm._serve import Server, serve
from kvshm.connector.library import connect
from kvshm.server.config import MIN_POOL_BYTES
from kvshm.shm_layout.errors import Error

_ROUTES = {"cpu": ("mapped", "ring"), "cuda": ("cuda_ipc", "mapped", "ring")}
_POOL_PROMPTS = 2
_WARM_ROUNDS = _POOL_PROMPTS  # by then each route has been through the pool

Progress = Callable[[int, int], None]  # turns done, and turns in all
Turn = Callable[[], tuple[float, float]]  # bytes a second, storing and retrieving


def measure(
    geometry: Geometry, tokens: int, chunk_size: int, rounds: int, progress: Progress
) -> dict[str, Any]:
    hardware = figures.hardware()
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    hardware["gpu"] = torch.cuda.get_device_name() if "cuda" in devices else None
    size_bytes = tokens * geometry.token_bytes
    turns: dict[tuple[str, str], Turn] = {}
    unavailable = []
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(_serve(size_bytes, chunk_size))
        for device in devices:
            kv = _allocate(geometry, tokens, device)
            turns |= _flat_turns(device)
            for route in _ROUTES[device]:
                client = stack.enter_context(connect(server.url, "bench", route))
                try:
                    client.register(kv.layers, geometry.block_size)
                except Error as error:
                    unavailable.append({"memory": device, "name": route, "reason": str(error)})
                else:
                    turns[device, route] = partial(round_trip, client, kv, tokens, route)
        samples = _take_turns(turns, rounds, progress)
    return {
        "hardware": hardware,
        "geometry": asdict(geometry) | {"piece_bytes": geometry.piece_bytes},
        "tokens": tokens,
        "chunk_size": chunk_size,
        "transfer_bytes": size_bytes,
        "results": _rows(samples),
        "unavailable": unavailable,
    }


def _serve(transfer_bytes: int, chunk_size: int) -> Server:
    try:
        return serve(max(MIN_POOL_BYTES, _POOL_PROMPTS * transfer_bytes) / (1 << 30), chunk_size)
    except Error as error:
        raise Error(
            f"the benchmark's pool holds {_POOL_PROMPTS} prompts, so fewer --tokens make it "
            f"smaller. Its server said: {error}"
        ) from None


def _allocate(geometry: Geometry, tokens: int, device: str) -> PagedKV:
    try:
        return PagedKV(geometry, tokens, device)
    except (MemoryError, RuntimeError) as error:
        raise Error(f"the KV does not fit in {device} memory; lower --tokens ({error})") from None


def _flat_turns(device: str) -> dict[tuple[str, str], Turn]:
    if device == "cuda":
        return {(device, "flat DMA"): FlatDma().bytes_per_s}
    most = min(4, figures.cores())  # as many as the host copier takes
    flat = FlatCopy(most)

    def turn(threads: int) -> tuple[float, float]:
        rate = flat.bytes_per_s(threads)
        return rate, rate

    return {
        (device, f"flat copy, {threads} thread{'s' * (threads > 1)}"): partial(turn, threads)
        for threads in sorted({1, most})
    }


def _take_turns(
    turns: dict[tuple[str, str], Turn], rounds: int, progress: Progress
) -> dict[tuple[str, str], list[tuple[float, float]]]:
    samples: dict[tuple[str, str], list[tuple[float, float]]] = {name: [] for name in turns}
    order = list(turns) * (_WARM_ROUNDS + rounds)
    for done, name in enumerate(order, 1):
        samples[name].append(turns[name]())
        progress(done, len(order))
    return {name: rates[_WARM_ROUNDS:] for name, rates in samples.items()}


def _rows(samples: dict[tuple[str, str], list[tuple[float, float]]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"memory": memory, "name": name} for memory, name in samples]
    for column, direction in enumerate(("store", "retrieve")):
        best_flat: dict[str, float] = {}
        for row, rates in zip(rows, samples.values(), strict=True):
            summary = figures.summarize([rate[column] for rate in rates])
            row[f"{direction}_bytes_per_s"] = summary
            if row["name"].startswith("flat"):
                best_flat[row["memory"]] = max(summary["median"], best_flat.get(row["memory"], 0))
        for row in rows:
            median = row[f"{direction}_bytes_per_s"]["median"]
            row[f"{direction}_of_flat"] = median / best_flat[row["memory"]]
    return rows
