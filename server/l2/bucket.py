"""L2 in an S3 bucket. The endpoint and the credentials come from the usual AWS variables."""

import io
import math
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from obstore import exceptions
from obstore.store import S3Store

from kvshm.server.l2.objects import Bytes
from kvshm.shm_layout.errors import Error

_TIMEOUT_S = 30
_REMEMBER_S = 600  # after which a lifecycle rule may have removed an object
_REMEMBER_COUNT = 1 << 16
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


class Bucket:
    capacity_bytes = math.inf

    def __init__(self, bucket: str, prefix: str) -> None:
        self._seen_at: OrderedDict[str, float] = OrderedDict()
        self._lock = threading.Lock()
        _clean_variables()
        endpoint = next(filter(None, map(os.getenv, _ENDPOINT_VARIABLES)), "")
        if endpoint and not _is_url(endpoint):
            raise Error("AWS_ENDPOINT_URL is not a URL; write it like https://HOST:PORT")
        config: Any = {"endpoint": endpoint} if endpoint else {}
        try:
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                config=config,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(seconds=_TIMEOUT_S),
                },
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            )
        except (exceptions.BaseError, ValueError):
            raise Error(
                "the S3 settings are not usable; check the prefix in --l2, and that "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are set together"
            ) from None

    def knows(self, name: str) -> bool:
        return time.monotonic() < self._seen_at.get(name, -math.inf) + _REMEMBER_S

    def has(self, name: str) -> bool:
        try:
            self._store.head(name)
        except FileNotFoundError:
            self._forget(name)
            return False
        self._remember(name)
        return True

    def open(self, name: str) -> io.RawIOBase:
        try:
            return _Download(self._store.get(name).bytes())
        except FileNotFoundError:
            self._forget(name)
            raise

    def write(self, name: str, content: Bytes) -> None:
        # In one request, so that a kill leaves no parts behind to pay for.
        self._store.put(name, content.data, use_multipart=False)
        self._remember(name)

    def remove(self, name: str) -> None:
        self._forget(name)
        self._store.delete(name)

    def refresh(self, names: Sequence[str]) -> None:
        """A bucket has no order of use; its lifecycle rule goes by age."""

    def explain(self, error: BaseException) -> str:
        # Never the error's own text, which can quote the endpoint, the key id and the signature.
        if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
            return "access is denied; check the AWS credentials and the bucket's policy"
        if isinstance(error, FileNotFoundError):
            return "the bucket does not exist; create it, or correct --l2"
        if status := re.search(r"status code: (\d{3})", str(error)):
            return f"the endpoint answers HTTP {status[1]}; check its load, and AWS_REGION"
        return (
            "the endpoint does not answer; check AWS_ENDPOINT_URL, the credentials and the network"
        )

    def _remember(self, name: str) -> None:
        with self._lock:
            self._seen_at[name] = time.monotonic()
            self._seen_at.move_to_end(name)
            if len(self._seen_at) > _REMEMBER_COUNT:
                self._seen_at.popitem(last=False)

    def _forget(self, name: str) -> None:
        with self._lock:
            self._seen_at.pop(name, None)


def _clean_variables() -> None:
    """A file of secrets often leaves a line end on a value, and obstore panics on those."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        os.environ[name] = os.environ[name].strip()
        if not os.environ[name].isprintable():
            raise Error(f"{name} has a line break or a control character in it; set it again")


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return bool(re.fullmatch(r"https?://\S+", text) and parts.hostname and parts.port != 0)
    except ValueError:  # of the port
        return False


class _Download(io.RawIOBase):
    """Unlike BytesIO, this copies nothing at the start and lets go of the GIL as it reads."""

    def __init__(self, content: Any) -> None:
        self._rest = np.frombuffer(content, np.uint8)

    def readinto(self, buffer: Any) -> int:
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        np.frombuffer(buffer, np.uint8)[: len(part)] = part
        return len(part)
