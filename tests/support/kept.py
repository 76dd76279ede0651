"""Kept pools of a test's own."""

import contextlib
import io
import secrets
import tarfile

from kvshm.shm_layout import segment


def files_of(name):
    return sorted(it for it in segment.DIRECTORY.iterdir() if f"kvshm-kept-{name}." in it.name)


@contextlib.contextmanager
def own_name(start="test"):
    name = f"{start}-{secrets.token_hex(4)}"
    try:
        yield name
    finally:
        for path in files_of(name):
            path.unlink()


def pack(name, archive_path):
    """Save the files of a kept pool whose server has ended."""
    with tarfile.open(archive_path, "x:gz") as archive:
        for path in files_of(name):
            data = b"" if path.suffix == ".key" else path.read_bytes()  # only its locks count
            member = tarfile.TarInfo(path.name.partition(".")[2])
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@contextlib.contextmanager
def unpacked(archive_path):
    """Put a saved pool back in shared memory, and give its new name."""
    with own_name() as name, tarfile.open(archive_path) as archive:
        for member in archive:
            path = segment.DIRECTORY / f"kvshm-kept-{name}.{member.name}"
            path.write_bytes(archive.extractfile(member).read())
        yield name
