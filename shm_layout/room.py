"""How much shared memory can be had without a SIGBUS or the out-of-memory killer."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvshm.shm_layout import segment

_CGROUPS = Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    room_bytes: int
    name: str
    remedy: str


def limits() -> list[Limit]:
    found = [
        Limit(
            shutil.disk_usage(segment.DIRECTORY).free,
            str(segment.DIRECTORY),
            "enlarge it (Docker: --shm-size or --ipc=host; Kubernetes: an emptyDir with medium "
            f"Memory; a host: mount -o remount,size=SIZE {segment.DIRECTORY})",
        ),
        Limit(_table(Path("/proc/meminfo"))["MemAvailable:"] << 10, "memory", "free some memory"),
    ]
    remedy = "raise that limit (Docker: --memory; systemd: MemoryMax)"
    return found + [Limit(room, "the cgroup memory limit", remedy) for room in _cgroup_rooms()]


def _cgroup_rooms() -> Iterator[int]:
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = _CGROUPS, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            root = _CGROUPS / "memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        # Any ancestor can set the limit, and a container sees its own group as the root.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if (room := _cgroup_room(root / group, *files)) is not None:
                yield room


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
