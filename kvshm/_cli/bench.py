"""`kvshm bench`: its flags and its table. The measuring is in `kvshm/_bench`."""

import dataclasses
import json
import sys
from typing import Annotated, Any

from typer import Option

from kvshm._bench.geometry import PRESETS, Geometry, preset
from kvshm.shm_layout.errors import Error

_DEFAULT_BYTES = 256 << 20


def bench(
    model: Annotated[str, Option(help=f"A geometry: {', '.join(PRESETS)}.")] = "llama-3.1-8b",
    layers: Annotated[int | None, Option(help="In place of the model's.")] = None,
    kv_heads: Annotated[int | None, Option(help="In place of the model's.")] = None,
    head_dim: Annotated[int | None, Option(help="In place of the model's.")] = None,
    item_bytes: Annotated[int, Option(help="1 for fp8, 2 for bf16, 4 for fp32.")] = 2,
    block_size: Annotated[int, Option(help="Tokens in a block.")] = 16,
    chunk_size: Annotated[int, Option(help="Tokens in a chunk.")] = 256,
    tokens: Annotated[int | None, Option(help="In a transfer; about 256 MiB if unset.")] = None,
    rounds: Annotated[int, Option(help="Timed transfers on each route.")] = 15,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time each route beside this machine's flat copy, through a server of its own."""
    given = {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim}
    geometry = dataclasses.replace(
        preset(model),
        item_bytes=item_bytes,
        block_size=block_size,
        **{name: value for name, value in given.items() if value is not None},
    )
    tokens = _transfer_tokens(geometry, chunk_size, tokens)
    if rounds < 1:
        raise Error(f"--rounds is {rounds}; give 1 or more")
    report = _measure(geometry, tokens, chunk_size, rounds)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_table(report)


def _transfer_tokens(geometry: Geometry, chunk_size: int, tokens: int | None) -> int:
    if chunk_size < 1 or chunk_size % geometry.block_size:
        raise Error(
            f"--chunk-size is {chunk_size}; give a multiple of --block-size, {geometry.block_size}"
        )
    if tokens is None:
        return max(1, round(_DEFAULT_BYTES / geometry.token_bytes / chunk_size)) * chunk_size
    if tokens < 1 or tokens % chunk_size:
        raise Error(f"--tokens is {tokens}; give a multiple of --chunk-size, {chunk_size}")
    return tokens


def _measure(geometry: Geometry, tokens: int, chunk_size: int, rounds: int) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import Progress

    size_mib = tokens * geometry.token_bytes / (1 << 20)
    print(f"Moving {tokens} tokens ({size_mib:g} MiB) {rounds} times a route", file=sys.stderr)
    # Drawn between turns, since a thread of its own would run during the timed copies.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("Measuring", total=None)
        from kvshm._bench.routes import measure

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total, refresh=True)

        return measure(geometry, tokens, chunk_size, rounds, advance)


def _print_table(report: dict[str, Any]) -> None:
    from kvshm._bench.figures import spread

    hardware = report["hardware"]
    print(f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['gpu'] or 'no GPU'}")
    print(f"Shuffled pieces of {report['geometry']['piece_bytes'] / 1024:g} KiB; all bytes checked")
    print("GB/s as median (quartiles), and as a share of the fastest flat copy\n")
    print(f"{'':26}{'store':30}retrieve")
    for row in report["results"]:
        cells = (
            f"{spread(row[f'{way}_bytes_per_s'], 1e-9):22} {row[f'{way}_of_flat']:.2f}"
            for way in ("store", "retrieve")
        )
        print(f"{row['memory']:5}{row['name']:21}{'   '.join(cells)}")
    for row in report["unavailable"]:
        print(f"{row['memory']:5}{row['name']:21}unavailable: {row['reason']}")
