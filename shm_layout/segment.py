"""The header that starts every segment, and how segments are named, made and opened.

    0        8         12     16      24              32           64              4096
    | magic  | version | kind | epoch | payload_bytes | (reserved) | kind's fields | payload ...

Integers are little-endian. A segment belongs to one epoch and is never shrunk or reused, since
either would kill a process that still maps it. Only a kept pool passes to a later epoch. If it is
made smaller, its file keeps its length, and has holes past the payload.
"""

import contextlib
import ctypes
import enum
import os
import struct
from pathlib import Path

import posix_ipc

from kvshm.shm_layout.errors import Error

DIRECTORY = Path("/dev/shm")
MAGIC = b"kvshm\0\0\0"
VERSION = 1
FIELDS_OFFSET = 64
HEADER_BYTES = 4096

_HEADER = struct.Struct("<8sIIQQ")
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with FALLOC_FL_KEEP_SIZE

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class Kind(enum.IntEnum):
    KEY = 1
    POOL = 2
    RING = 3
    ENTRIES = 4
    LEASES = 5


def name_of(epoch: int, part: str) -> str:
    return f"kvshm-{epoch:016x}-{part}"


def create(name: str, kind: Kind, epoch: int, payload_bytes: int, gid: int | None) -> int:
    """Return the descriptor of a new segment whose payload is not reserved yet."""
    try:
        fd: int = posix_ipc.SharedMemory(name, posix_ipc.O_CREX, 0o600).fd
    except (OSError, posix_ipc.Error) as error:
        raise _cannot_create(error) from error
    try:
        share(fd, gid)
        os.posix_fallocate(fd, 0, HEADER_BYTES)
        os.ftruncate(fd, HEADER_BYTES + payload_bytes)
        os.pwrite(fd, _HEADER.pack(MAGIC, VERSION, kind, epoch, payload_bytes), 0)
    except OSError as error:
        os.close(fd)
        unlink(name)
        raise _cannot_create(error) from error
    return fd


def take_over(
    path: Path, name: str, kind: Kind, epoch: int, payload_bytes: int, gid: int | None
) -> int:
    """Like `create`, but the name is a second one for a file that is there."""
    try:
        os.link(path, DIRECTORY / name)
        fd = os.open(DIRECTORY / name, os.O_RDWR)
        share(fd, gid)
        os.pwrite(fd, _HEADER.pack(MAGIC, VERSION, kind, epoch, payload_bytes), 0)
    except OSError as error:
        raise _cannot_create(error) from error
    return fd


def reserve(fd: int, offset: int, size_bytes: int) -> None:
    """Claim payload pages now, because a write to a page that cannot be had raises SIGBUS."""
    try:
        os.posix_fallocate(fd, HEADER_BYTES + offset, size_bytes)
    except OSError as error:
        raise _cannot_create(error) from error


def punch(fd: int, offset: int, size_bytes: int) -> None:
    """Free payload pages. Unlike a shorter file, a hole harms no process that maps it."""
    if _fallocate(fd, _PUNCH_HOLE, HEADER_BYTES + offset, size_bytes):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def check_group(gid: int | None) -> None:
    """Raise unless this user may share segments with a group."""
    with open(os.memfd_create("kvshm-group")) as file:
        try:
            share(file.fileno(), gid)
        except OSError:
            raise Error(
                f"this user may not share memory with group {gid}; join that group, "
                "or give --shm-group one of yours"
            ) from None


def share(file: int | Path, gid: int | None) -> None:
    if gid is not None:
        os.chown(file, -1, gid)
    os.chmod(file, 0o600 if gid is None else 0o660)


def open_checked(name: str, kind: Kind, epoch: int) -> tuple[int, int]:
    """Return the descriptor and the payload size of an existing segment."""
    try:
        fd: int = posix_ipc.SharedMemory(name).fd
    except posix_ipc.ExistentialError as error:
        raise Error(
            f"the server's segment {name} is not in this process's {DIRECTORY}; run both on one "
            f"host and share {DIRECTORY} (Docker: --ipc=host; Kubernetes: one memory volume)"
        ) from error
    except posix_ipc.PermissionsError as error:
        raise Error(
            f"this user may not open the server's segment {name}; run both as one user, "
            "or start the server with --shm-group and a group of yours"
        ) from error
    except OSError as error:
        raise Error(f"cannot open the server's segment {name} ({error}); raise ulimit -n") from None
    try:
        return fd, check_header(os.pread(fd, _HEADER.size, 0), os.fstat(fd).st_size, kind, epoch)
    except Error as error:
        os.close(fd)
        raise Error(f"segment {name} {error}") from None


def check_header(header: bytes, file_bytes: int, kind: Kind, epoch: int) -> int:
    """Return the payload size, if the header is the expected one and the file is whole.

    The file may be longer than that, since a kept pool that shrinks is never truncated.
    """
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise Error("has no kvshm header; restart the server")
    _, version, found_kind, found_epoch, payload_bytes = _HEADER.unpack_from(header)
    if version != VERSION:
        raise Error(
            f"has memory layout {version}, but this side reads layout {VERSION}; "
            "install the same kvshm release on both sides"
        )
    if (found_kind, found_epoch) != (kind, epoch) or file_bytes < HEADER_BYTES + payload_bytes:
        raise Error("does not match its header; restart the server")
    return int(payload_bytes)


def unlink(name: str) -> None:
    with contextlib.suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_shared_memory(name)


def _cannot_create(error: Exception) -> Error:
    return Error(
        f"cannot create shared memory in {DIRECTORY} ({error}); make it writable and larger "
        "(Docker: --shm-size), or lower --l1-size-gb"
    )
