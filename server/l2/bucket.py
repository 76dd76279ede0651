"""L2 in an S3 bucket. The endpoint and the credentials come from AWS's environment variables."""

import contextlib
import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from kvshm.server.l2.backend import BackendError, NoSuchObject
from kvshm.server.l2.objects import NAME, PREFIX, Bytes, is_ours
from kvshm.server.l2.remote import REMEMBER_COUNT, Download, Seen
from kvshm.shm_layout.errors import Error

_TIMEOUT_S = 30
_READ_BYTES = 64 << 10  # the least that a download hands over at once
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_SETTINGS = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "REGION", "DEFAULT_REGION")
# What an error's text may say, and what that means. The first that matches counts.
_CAUSES = {
    r"redirect without LOCATION|<Code>(AuthorizationHeaderMalformed|IllegalLocationConstraint)": (
        "the bucket is in another region; set AWS_REGION to the bucket's"
    ),
    r"<Code>(ExpiredToken|TokenRefreshRequired)": (
        "the session token has expired; start the server with a new AWS_SESSION_TOKEN, "
        "or give it a role, whose tokens are renewed"
    ),
    r"<Code>InvalidToken": "the session token is not valid; correct or unset AWS_SESSION_TOKEN",
    r"/latest/(api/token|meta-data/)": (
        "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the "
        "server a role. AWS_PROFILE and ~/.aws are not read"
    ),
    r"Failed to read .*token file": "the file with the role's token cannot be read; check its path",
}


def from_url(url: str, size_gb: float | None) -> "Bucket":
    match = re.fullmatch(r"(?i:s3)://([\w][\w.-]+)(?:/([^?#]*))?", url, re.ASCII)
    if not match:
        raise Error(
            "a bucket in --l2 must be s3://BUCKET/PREFIX; an endpoint and credentials go in "
            "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if size_gb:
        raise Error("--l2-size-gb bounds only a directory; give the bucket a lifecycle rule")
    return Bucket(match[1], (match[2] or "").strip("/"))


class Bucket:
    """A `Backend` on S3. It remembers which objects it has seen lately, to save requests."""

    capacity_bytes = math.inf
    used_bytes = None

    def __init__(self, bucket: str, prefix: str) -> None:
        self.location = f"s3://{bucket}/{prefix}"
        self._seen = Seen[bool]()
        self._undeleted: set[str] = set()  # damaged, so a write must replace them
        endpoint = next(filter(None, map(_variable, _ENDPOINT_VARIABLES)), "")
        if endpoint and not _is_url(endpoint):
            raise Error("AWS_ENDPOINT_URL is not a URL; write it like https://HOST:PORT")
        config: Any = {it.lower(): value for it in _SETTINGS if (value := _variable(f"AWS_{it}"))}
        config |= {"aws_endpoint_url_s3": endpoint} if endpoint else {}
        config["disable_bulk_delete"] = True  # some stores lack it, and all have the plain one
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
        return bool(self._seen.get(name))

    def has(self, name: str) -> bool:
        if name in self._undeleted:
            return False
        with _explained():
            try:
                self._head(name)
            except FileNotFoundError:
                self._seen.forget(name)
                return False
        self._seen.remember(name, True)
        return True

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[io.RawIOBase]:
        yield Download(self._download(name))

    def write(self, name: str, content: Bytes) -> None:
        with _explained():  # in one request, so that a kill leaves no parts behind to pay for
            self._store.put(name, content.data, use_multipart=False)
        self._undeleted.discard(name)
        self._seen.remember(name, True)

    def discard(self, name: str) -> None:
        self._seen.forget(name)
        try:
            with _explained():
                self._store.delete(name)
        except BackendError:
            if len(self._undeleted) < REMEMBER_COUNT:
                self._undeleted.add(name)

    def names(self) -> Iterator[str]:
        with _explained():
            for page in self._store.list():
                yield from filter(NAME.fullmatch, (each["path"] for each in page))

    def remove_if_ours(self, name: str) -> bool:
        self._seen.forget(name)
        with _explained():
            try:
                size_bytes = min(len(PREFIX), self._store.head(name)["size"])
                start = self._store.get_range(name, start=0, end=size_bytes) if size_bytes else b""
            except FileNotFoundError:
                return False
            ours = is_ours(bytes(start))
            if ours:
                self._store.delete(name)
        return ours

    def refresh(self, names: Sequence[str]) -> None:
        """A bucket has no order of use; its lifecycle rule goes by age."""

    def _head(self, name: str) -> None:
        try:
            self._store.head(name)
        except exceptions.GenericError as error:
            if "status code: 400" in str(error):  # only the answer to a GET has a body to say why
                self._store.get_range(name, start=0, end=1)
            raise

    def _download(self, name: str) -> Iterator[Any]:
        with _explained(), contextlib.suppress(FileNotFoundError):
            yield from self._store.get(name).stream(min_chunk_size=_READ_BYTES)
            return
        self._seen.forget(name)
        raise NoSuchObject


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except GeneratorExit:
        raise
    except BaseException as error:  # a panic in obstore is not an Exception
        raise BackendError(_cause_of(error)) from None


def _cause_of(error: BaseException) -> str:
    """Never the error's own text, which can quote the endpoint, the key id and the signature."""
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, str(error)):
            return cause
    denials = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
    if isinstance(error, denials) or "status code: 403" in str(error):  # as a listing has it
        return "access is denied; check the AWS credentials and the bucket's policy"
    if isinstance(error, FileNotFoundError):
        return "the bucket does not exist; create it, or correct --l2"
    if status := re.search(r"status code: (\d{3})", str(error)):
        return f"the endpoint answers HTTP {status[1]}; check its load and its log"
    return "the endpoint does not answer; check AWS_ENDPOINT_URL and the network"


def _variable(name: str) -> str:
    """Read a setting, and strip it: obstore panics on the line end that a secret may have."""
    value = os.getenv(name, "").strip()
    if not value.isprintable():
        raise Error(f"{name} has a line break or a control character in it; set it again")
    return value


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return bool(re.fullmatch(r"https?://\S+", text) and parts.hostname and parts.port != 0)
    except ValueError:  # of the port
        return False
