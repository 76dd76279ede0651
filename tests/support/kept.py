"""Kept pools of a test's own."""

import contextlib
import secrets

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
