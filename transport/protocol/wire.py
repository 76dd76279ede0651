"""A ZMQ frame is b"kvshm", a version byte, then a MessagePack array of requests or of replies.

The first six bytes never change their meaning, so any two releases can name a mismatch.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, TypeVar

import msgspec

from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.messages import Body, Reply, Request

T = TypeVar("T")

_MAGIC = b"kvshm"
_PREFIX = _MAGIC + bytes([messages.VERSION])
_SHARED_BYTES = 64 << 10  # a larger request travels alone: the others would wait for its work
_TOGETHER = msgspec.Meta(min_length=1, max_length=messages.MAX_TOGETHER)
_requests = msgspec.msgpack.Decoder(Annotated[list[Request], _TOGETHER])
_replies = msgspec.msgpack.Decoder(Annotated[list[Reply], _TOGETHER])
_bodies: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Body)


class OtherProtocol(Error):
    """The peer is of another release of kvshm."""


def encode_requests(
    requests: Iterable[tuple[Body, int]], epoch: int, secret: bytes, session: int
) -> Iterator[bytes]:
    """Bodies and their ids, in order, in as few frames as may be."""
    together: list[msgspec.Raw] = []
    together_bytes = 0
    for body, request_id in requests:
        request = msgspec.msgpack.encode((request_id, epoch, secret, session, body))
        size_bytes = len(_PREFIX) + 1 + len(request)  # of a frame with this request alone
        if size_bytes > messages.MAX_MESSAGE_BYTES:
            raise Error(
                f"a {type(body).__name__} message of {size_bytes} bytes is over the limit of "
                f"{messages.MAX_MESSAGE_BYTES}; use larger blocks or a larger --chunk-size"
            )
        together_bytes += size_bytes
        if together and (together_bytes > _SHARED_BYTES or len(together) == messages.MAX_TOGETHER):
            yield _PREFIX + msgspec.msgpack.encode(together)
            together, together_bytes = [], size_bytes
        together.append(msgspec.Raw(request))
    if together:
        yield _PREFIX + msgspec.msgpack.encode(together)


def encode_replies(replies: list[Reply]) -> bytes:
    return _PREFIX + msgspec.msgpack.encode(replies)


def decode_requests(frame: bytes) -> list[Request]:
    return _decode(_requests, _unwrap(frame))


def decode_body(request: Request) -> Body:
    body: Body = _decode(_bodies, request.body)
    return body


def decode_replies(frame: bytes) -> list[Reply]:
    return _decode(_replies, _unwrap(frame))


def _unwrap(frame: bytes) -> memoryview:
    if frame.startswith(_PREFIX):
        return memoryview(frame)[len(_PREFIX) :]
    if frame.startswith(_MAGIC) and len(frame) > len(_MAGIC):
        raise OtherProtocol(
            f"the peer speaks kvshm protocol {frame[len(_MAGIC)]} and this side protocol "
            f"{messages.VERSION}; install the same kvshm release on both sides"
        )
    raise Error(
        "the peer does not speak kvshm's protocol; if it is LMCache, replace both ends together"
    )


def _decode(decoder: "msgspec.msgpack.Decoder[T]", data: memoryview | msgspec.Raw) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Error(
            f"a message is malformed or past a limit ({error}); "
            "docs/contributing/protocol.md has the limits"
        ) from None
