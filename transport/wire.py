"""One ZMQ frame per message: b"kvshm", a version byte, then MessagePack.

The first six bytes never change their meaning, so any two releases can name a mismatch.
"""

from typing import Any, TypeVar

import msgspec

from kvshm.shm_layout.errors import Error
from kvshm.transport import messages
from kvshm.transport.messages import Body, Reply, Request

T = TypeVar("T")

_MAGIC = b"kvshm"
_PREFIX = _MAGIC + bytes([messages.VERSION])
_requests = msgspec.msgpack.Decoder(Request)
_replies = msgspec.msgpack.Decoder(Reply)
_bodies: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Body)


def encode_request(request_id: int, epoch: int, secret: bytes, session: int, body: Body) -> bytes:
    frame = _PREFIX + msgspec.msgpack.encode((request_id, epoch, secret, session, body))
    if len(frame) > messages.MAX_MESSAGE_BYTES:
        raise Error(
            f"a {type(body).__name__} message of {len(frame)} bytes is over the limit of "
            f"{messages.MAX_MESSAGE_BYTES}; use larger blocks or a larger --chunk-size"
        )
    return frame


def encode_reply(reply: Reply) -> bytes:
    return _PREFIX + msgspec.msgpack.encode(reply)


def decode_request(frame: bytes) -> Request:
    return _decode(_requests, _unwrap(frame))


def decode_body(request: Request) -> Body:
    body: Body = _decode(_bodies, request.body)
    return body


def decode_reply(frame: bytes) -> Reply:
    return _decode(_replies, _unwrap(frame))


def _unwrap(frame: bytes) -> memoryview:
    if frame.startswith(_PREFIX):
        return memoryview(frame)[len(_PREFIX) :]
    if frame.startswith(_MAGIC) and len(frame) > len(_MAGIC):
        raise Error(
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
            f"a message is malformed or past a limit ({error}); docs/protocol.md has the limits"
        ) from None
