"""`kvshm doctor`: check what goes wrong in practice, and give each remedy."""

import contextlib
import importlib.metadata
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from typer import Exit, Option

from kvshm._cli.kept import kept_pools, taken_bytes
from kvshm._cli.status import Url, engine_note, engine_process, printable, size, turned_away_note
from kvshm.server.process.options import parse_size_gb
from kvshm.shm_layout import room, segment
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.session import Session, ask_once
from kvshm.transport.copy import host_copy
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.address import DEFAULT_URL, Address

if TYPE_CHECKING:
    from kvshm.transport.cuda.driver import Device

_SMALLEST_POOL_GB = 1 / 32
_DOCKER_SHM_BYTES = 64 << 20
_TEST_BYTES = 2 << 20
_ROUTE_TIMEOUT_S = 30.0  # the server may have to start a CUDA context


class Finding(NamedTuple):
    """One line of the report."""

    verdict: Literal["ok", "info", "WARN", "FAIL"]
    subject: str
    detail: str


def doctor(
    url: Url = DEFAULT_URL,
    l1_size_gb: Annotated[
        str | None, Option(metavar="SIZE", help="Check that a new pool of this size would fit.")
    ] = None,
    keep_l1: Annotated[
        str | None, Option(metavar="NAME", help="Check that size as a resize of this kept pool.")
    ] = None,
) -> None:
    """Check this host and the server. Run it where the engine runs; exits 1 if a check fails."""
    address, failed = Address.parse(url), False
    size_gb = None if l1_size_gb is None else parse_size_gb(l1_size_gb, "--l1-size-gb")
    kept_bytes = 0 if keep_l1 is None else taken_bytes(keep_l1)
    for finding in _examine(address, size_gb, kept_bytes):
        print(f"{finding.verdict:4}  {finding.subject:18}  {printable(finding.detail)}", flush=True)
        failed |= finding.verdict == "FAIL"
    raise Exit(failed)


def _examine(address: Address, l1_size_gb: float | None, kept_bytes: int) -> Iterator[Finding]:
    yield from _room(l1_size_gb, kept_bytes)
    yield from (Finding("info", "kept pool", detail) for detail in kept_pools())
    findings = list(_server(address))
    yield from findings
    reachable = not any(finding.verdict == "FAIL" for finding in findings)
    if reachable:
        yield _round_trip(address, "mapped")
        yield _round_trip(address, "ring")
    yield from _gpu(address if reachable else None)
    if host_copy.FALLBACK_NOTICE:
        yield Finding("WARN", "C copier", host_copy.FALLBACK_NOTICE)
    else:
        yield Finding("ok", "C copier", "built")
    yield from _vllm()


def _room(l1_size_gb: float | None, kept_bytes: int) -> Iterator[Finding]:
    try:
        shm, *memory = (limit.with_kept(kept_bytes) for limit in room.limits())
        shm_bytes = shutil.disk_usage(segment.DIRECTORY).total
    except OSError as error:
        yield Finding("FAIL", str(segment.DIRECTORY), f"{error}; mount a tmpfs there, and /proc")
        return
    wanted_bytes = (l1_size_gb or _SMALLEST_POOL_GB) * (1 << 30)
    for subject, limit in (shm.name, shm), ("memory limit", min(memory)):
        found = f"{limit.name} has room for {size(limit.room_bytes)}"
        if kept_bytes:
            found += ", with what the kept pool gives back"
        if not max(limit.room_bytes, kept_bytes) >= wanted_bytes:
            # A running server's own pool may be what fills it.
            detail = f"{found}, too little for a new L1 of {size(wanted_bytes)}; {limit.remedy}"
            yield Finding("FAIL" if l1_size_gb else "WARN", subject, detail)
        elif limit is shm and shm_bytes <= _DOCKER_SHM_BYTES:
            yield Finding("WARN", subject, f"{found}, as in a default container; {limit.remedy}")
        else:
            yield Finding("ok", subject, found)


def _server(address: Address) -> Iterator[Finding]:
    try:
        status = ask_once(address, m.Status(), m.Report).status
    except Error as error:
        yield Finding("FAIL", "server", str(error))
        return
    release = status["release"]
    found = f"kvshm {release} at {address.url}, with {size(status['capacity_bytes'])} of L1"
    if release == m.RELEASE:
        yield Finding("ok", "server", found)
    else:
        yield Finding("WARN", "server", f"{found}; this side is {m.RELEASE}, so upgrade the older")
    yield Finding("ok", "shared segment", "this process can read the server's secret")
    if failure := status["pinning_failure"]:
        yield Finding("WARN", "L1 pinning", f"{failure}; raise the server's memory limit")
    if attempts := status["turned_away_clients_total"]:
        yield Finding("WARN", "turned away", turned_away_note(attempts))
    for row in status["engines"]:
        note = engine_note(row)
        process = f", process {engine_process(row)}" if row["pid"] else ""
        found = f"{row['served_name'] or row['label']} ({row['engine']}{process}) is {row['state']}"
        is_well = row["state"] == "caching" and not note
        yield Finding("ok" if is_well else "WARN", "engine", f"{found}: {note}" if note else found)


def _gpu(address: Address | None) -> Iterator[Finding]:
    from kvshm._serve import serve
    from kvshm.shm_layout.mapping import Mapping
    from kvshm.transport.copy.plan import Span
    from kvshm.transport.cuda.driver import call, device_at
    from kvshm.transport.cuda.pinning import Pinner

    try:
        device = device_at(0)
        version, count = call("cuDriverGetVersion"), call("cuDeviceGetCount")
    except Error as error:
        yield Finding("info", "GPU driver", f"only CPU tensors can be cached here: {error}")
        return
    yield Finding(
        "ok", "GPU driver", f"CUDA {version // 1000}.{version % 1000 // 10}, GPUs: {count}"
    )

    pages = Mapping(_TEST_BYTES)
    span = Span(pages.address, _TEST_BYTES, _TEST_BYTES)
    with contextlib.closing(Pinner(span, "the test pages")) as pinner:
        pinner.pin(0, device)
    if pinner.failure:
        yield Finding("WARN", "pinning", f"{pinner.failure}; free memory, or raise its limit")
    else:
        yield Finding("ok", "pinning", f"page-locked {size(_TEST_BYTES)}")

    try:
        with contextlib.ExitStack() as stack:
            address = address or Address.parse(stack.enter_context(serve(_SMALLEST_POOL_GB)).url)
            yield _round_trip(address, "cuda_ipc", device)
            yield _round_trip(address, "mapped", device)
    except Error as error:
        yield Finding("WARN", "cuda_ipc route", f"not tried, as no test server started: {error}")


def _round_trip(address: Address, route: m.Route, device: "Device | None" = None) -> Finding:
    """Register as a worker would, which runs the route's test between the two processes."""
    from kvshm.connector.attach import take_route
    from kvshm.shm_layout.mapping import Mapping
    from kvshm.transport.copy.paged import PagedMemory, Regions, Strided
    from kvshm.transport.cuda.probe import probe_memory
    from kvshm.transport.routes import ROUTES

    chosen, pages = ROUTES[route], Mapping(_TEST_BYTES)
    subject = f"{route} from a GPU" if device and not chosen.needs_gpu else f"{route} route"
    try:
        start = probe_memory(device) if device else pages.address
        block = Strided(start, (1, _TEST_BYTES), (_TEST_BYTES, 1), item_bytes=1, storage=0)
        memory = PagedMemory((Regions.of([block]),), num_blocks=1, on_gpu=device is not None)
        session = Session(address, _ROUTE_TIMEOUT_S)
        try:
            register = m.Register("kvshm doctor", secrets.token_hex(8))
            take_route(session, chosen, register, memory, device)
        finally:
            session.leave(Error("the check is over"))
    except Error as error:
        if device:
            return Finding("WARN", subject, f"workers will take another route: {error}")
        return Finding("FAIL", subject, str(error))
    copied = device or chosen.open_server
    return Finding("ok", subject, "a test copy came back intact" if copied else "L1 can be mapped")


def _vllm() -> Iterator[Finding]:
    """From package metadata, since importing vLLM takes many seconds."""
    from kvshm.connector.vllm import names
    from kvshm.connector.vllm.compat import releases

    try:
        version = importlib.metadata.version("vllm")
        releases.check_version(version)
    except importlib.metadata.PackageNotFoundError:
        yield Finding("info", "vLLM", "not installed here; the server and the library need none")
        return
    except Error as error:
        yield Finding("FAIL", "vLLM", str(error))
        return
    allowed = os.environ.get("VLLM_PLUGINS")
    if "kvshm" not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
        yield Finding("FAIL", "vLLM", "it cannot find kvshm's plugin; install kvshm with pip here")
        return
    if allowed is not None and "kvshm" not in allowed.split(","):
        yield Finding("FAIL", "vLLM", "VLLM_PLUGINS leaves kvshm's plugin out; add kvshm to it")
        return
    yield Finding("ok", "vLLM", version)
    try:
        if names.replaces_lmcache():
            yield Finding("ok", names.LMCACHE_NAME, "kvshm answers to this name")
        else:
            remedy = f"set {names.REPLACE_VARIABLE}=1 for vLLM, or ask for {names.NAME}"
            yield Finding("info", names.LMCACHE_NAME, f"LMCache holds this name; {remedy}")
    except Error as error:
        yield Finding("FAIL", names.LMCACHE_NAME, str(error))
