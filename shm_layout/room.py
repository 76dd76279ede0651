"""How much shared memory can be had without a SIGBUS or the out-of-memory killer."""

import itertools
import shutil
import sys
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
    shared_bytes: int = sys.maxsize  # the most shared memory that counts against it now

    def with_kept(self, kept_bytes: int) -> "Limit":
        """The bound on a pool that takes a kept one's place.

        A kept pool's pages stay charged to the cgroup that reserved them. In a new container they
        take nothing from the limit, and so they give nothing back.
        """
        return self._replace(room_bytes=self.room_bytes + min(kept_bytes, self.shared_bytes))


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
            if found := _cgroup_room(root / group, limit_file, *usage):
                room_bytes, shared_bytes = found
                yield Limit(room_bytes, *kinds[limit_file], shared_bytes)


def _cgroup_room(
    group: Path, limit_file: str, usage_file: str, prefix: str
) -> tuple[int, int] | None:
    """The bytes that a group has left, and those of the shared memory that is charged to it."""
    try:
        limit, usage = (int((group / file).read_text()) for file in (limit_file, usage_file))
        stat = _table(group / "memory.stat")
    except (OSError, ValueError):  # no such group here, or "max"
        return None
    page_cache = sum(stat.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
    return max(0, limit - usage + page_cache), stat.get(f"{prefix}shmem", 0)


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
