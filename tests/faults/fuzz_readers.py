"""Coverage-guided fuzzing of all that reads a peer's bytes: `fuzz_readers CORPUS [FLAG...]`.

The flags are libFuzzer's. It needs atheris; `check` is also what the property tests call.
"""

import contextlib
import sys
from pathlib import Path

_EPOCH, _POOL_BYTES = 7, 1 << 20


def check(data):
    """Each reader gives a sound result or a `kvshm.Error`, and nothing else."""
    import msgspec

    from kvshm.shm_layout import segment
    from kvshm.shm_layout.errors import Error
    from kvshm.transport.copy.plan import Pieces, Span
    from kvshm.transport.protocol import wire

    with contextlib.suppress(Error):
        bodies = list(map(wire.decode_body, wire.decode_requests(data)))
        frames = wire.encode_requests([(body, 1) for body in bodies], 1, b"", 1)
        again = [request for frame in frames for request in wire.decode_requests(frame)]
        assert list(map(wire.decode_body, again)) == bodies
    with contextlib.suppress(Error):
        msgspec.msgpack.encode(wire.decode_replies(data))
    with contextlib.suppress(Error):
        file_bytes = segment.HEADER_BYTES + _POOL_BYTES
        payload_bytes = segment.check_header(data, file_bytes, segment.Kind.POOL, _EPOCH)
        assert payload_bytes <= _POOL_BYTES and data.startswith(_header(payload_bytes))
    with contextlib.suppress(Error):
        for start, size in zip(*Pieces.from_extents(data, Span(0, _POOL_BYTES)), strict=True):
            assert 0 <= int(start) < int(start) + int(size) <= _POOL_BYTES


def seeds():
    from kvshm.shm_layout.arena import EXTENT
    from kvshm.transport.protocol import messages as m
    from kvshm.transport.protocol import wire
    from tests.faults import raw

    allocation = m.Allocation(bytes(64), 4096)
    export = m.CudaExport(bytes(16), [allocation], allocation, 1, [bytes(32)])
    requests = [*raw.GUARDED, m.Hello(), m.Register("a", "b", "cuda_ipc", 0, (8,), export)]
    extents = EXTENT.pack(0, 64) + EXTENT.pack(4096, 64)
    answers = [m.Welcome(256, "1"), m.Done(1), m.Reserved(1, [[0]], extents, 0), m.Refusal("no")]
    answers += [m.Found(1, 1, extents), m.Report({"a": [1, {"b": None}]})]
    return [
        *(next(wire.encode_requests([(body, 1)], _EPOCH, bytes(32), 1)) for body in requests),
        *(wire.encode_replies([m.Reply(1, _EPOCH, answer)]) for answer in answers),
        _header(),
        extents,
    ]


def _header(payload_bytes=_POOL_BYTES):
    from kvshm.shm_layout import segment

    fields = segment.MAGIC, segment.VERSION, segment.Kind.POOL, _EPOCH, payload_bytes
    return segment._HEADER.pack(*fields)


def main():
    import atheris

    with atheris.instrument_imports(include=["kvshm"]):
        corpus = seeds()
        check(corpus[0])
    for number, seed in enumerate(corpus):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
