"""From the URL in `--l2` to its back end. Every check that can refuse a start is made here."""

import importlib
import logging
from typing import TYPE_CHECKING, NamedTuple

from kvshm.shm_layout.errors import Error

if TYPE_CHECKING:
    from kvshm.server.l2.backend import Backend

log = logging.getLogger(__name__)


class _Kind(NamedTuple):
    """A kind of back end. Its module is imported only when it is used, as its packages may lack."""

    module: str  # has `from_url(url, size_gb)`
    extra: str  # which installs those packages


_DIRECTORY = _Kind("directory", "l2")
_VALKEY = _Kind("valkey_store", "valkey")
SCHEMES = {
    "file": _DIRECTORY,
    "s3": _Kind("bucket", "l2"),
    "valkey": _VALKEY,
    "valkeys": _VALKEY,
    "redis": _VALKEY,
    "rediss": _VALKEY,
}


def open_backend(url: str, size_gb: float | None) -> "Backend":
    """No error quotes the URL, since it may hold a password."""
    url = url.strip()
    is_path = url.startswith(("/", "~", "./", "../"))
    kind = _DIRECTORY if is_path else SCHEMES.get(url.partition("://")[0].lower())
    if not kind:
        raise Error(
            "--l2 must be file:///DIRECTORY, s3://BUCKET/PREFIX or valkey://HOST:PORT/PREFIX; "
            "redis:// works too, and valkeys:// or rediss:// for TLS"
        )
    try:
        module = importlib.import_module(f"{__package__}.{kind.module}")
    except ModuleNotFoundError as error:
        raise Error(
            f"--l2 needs the package {error.name}; "
            f"install kvshm with its extra, kvshm[{kind.extra}]"
        ) from None
    backend: Backend = module.from_url(url, size_gb)
    bound = f"at most {size_gb:g} GiB" if size_gb else "no bound but the disk; see --l2-size-gb"
    log.info("L2 is %r%s", backend.location, f", with {bound}" if kind is _DIRECTORY else "")
    return backend
