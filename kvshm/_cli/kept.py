"""What `kvshm doctor` says of kept pools."""

import os
import shlex
from collections.abc import Iterator

from kvshm._cli.status import size
from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.kept import Files


def taken_bytes(name: str) -> int:
    """The memory that a kept pool takes, or an error that lists the pools."""
    pools = {files.name: files for files in _every()}
    if name.strip() not in pools:
        known = ", ".join(map(repr, pools)) or "none"
        raise Error(f"there is no kept pool {name!r}; give --keep-l1 one of this host's: {known}")
    return pools[name.strip()].taken_bytes()


def kept_pools() -> Iterator[str]:
    for files in _every():
        try:
            state = (
                "a server has it; stop that, then" if files.is_claimed() else "no server has it;"
            )
        except PermissionError:
            state = "it is another user's; as that user, stop its server and"
        epochs = files.epochs()
        paths = [files.pool, files.entries, files.leases, *map(files.key, epochs)]
        for epoch in epochs:  # the names that a killed server left keep the memory too
            paths += segment.DIRECTORY.glob("*" + segment.name_of(epoch, "*"))
        command = shlex.join(["rm", "-f", *map(str, filter(os.path.lexists, paths))])
        taken = size(files.taken_bytes())
        yield f"{files.name!r} takes {taken}, and {state} free it with: {command}"


def _every() -> list[Files]:
    return Files.every() if segment.DIRECTORY.is_dir() else []
