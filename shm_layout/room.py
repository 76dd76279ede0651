"""How much shared memory can be had without a SIGBUS or the out-of-memory killer."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvshm.shm_layout import segment

_CGROUPS = Path("/sys/fs/cgroup")
_HARD = "the cgroup memory limit", "raise that limit (Docker: --memory; systemd: MemoryMax)"
# Shared memory cannot be reclaimed, so past this one the kernel all but stops the server.
_HIGH = "the cgroup memory limit memory.high", "raise that limit (systemd: MemoryHigh)"
# What a byte of pool costs besides: page tables, 8 bytes a small page, and the index, which takes
# about 400 bytes an entry. Entries are rarely under 100 KiB.
_OVERHEAD = 1 / 512 + 1 / 256


class Limit(NamedTuple):
    """One bound on the pool's size, and how to raise it."""

    room_bytes: int
    name: str
    remedy: str


def limits() -> list[Limit]:
    """The largest pool that each allows: /dev/shm first, then the limits on memory."""
    shm = Limit(
        shutil.disk_usage(segment.DIRECTORY).free,
        str(segment.DIRECTORY),
        "enlarge it (Docker: --shm-size or --ipc=host; Kubernetes: an emptyDir with medium "
        f"Memory; a host: mount -o remount,size=SIZE {segment.DIRECTORY})",
    )
    free = Limit(_table(Path("/proc/meminfo"))["MemAvailable:"] << 10, "memory", "free some memory")
    memory = [free, *_cgroup_limits()]
    return [shm, *(it._replace(room_bytes=int(it.room_bytes / (1 + _OVERHEAD))) for it in memory)]


def _cgroup_limits() -> Iterator[Limit]:
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, usage = _CGROUPS, ("memory.current", "")
            kinds = {"memory.max": _HARD, "memory.high": _HIGH}
        elif "memory" in controllers.split(","):
            root, usage = _CGROUPS / "memory", ("memory.usage_in_bytes", "total_")
            kinds = {"memory.limit_in_bytes": _HARD}
        else:
            continue
        # Any ancestor can set the limit, and a container sees its own group as the root.
        own = Path(path.lstrip("/"))
        for group, limit_file in itertools.product((own, *own.parents), kinds):
            room = _cgroup_room(root / group, limit_file, *usage)
            if room is not None:
                yield Limit(room, *kinds[limit_file])


def _cgroup_room(group: Path, limit_file: str, usage_file: str, prefix: str) -> int | None:
    try:
        limit, usage = (int((group / file).read_text()) for file in (limit_file, usage_file))
        stat = _table(group / "memory.stat")
    except (OSError, ValueError):  # no such group here, or "max"
        return None
    page_cache = sum(stat.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
    return max(0, limit - usage + page_cache)


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
