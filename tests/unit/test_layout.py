"""Golden bytes: a change that fails one of these needs a new layout or protocol version."""

import contextlib
import re
from pathlib import Path

import pytest

from kvshm import Error
from kvshm.shm_layout import key, mapping, segment
from kvshm.shm_layout.key import KeySegment
from kvshm.shm_layout.pool import OwnedPool, Pool
from kvshm.shm_layout.ring import Ring
from kvshm.transport.protocol import messages, wire


@pytest.fixture
def own():
    with contextlib.closing(KeySegment.create()) as created:
        yield created
        key.unlink_epoch(created.epoch)


def file_bytes(own, part):
    return (segment.DIRECTORY / f"kvshm-{own.epoch:016x}-{part}").read_bytes()


def header(own, kind, payload_bytes):
    numbers = own.epoch.to_bytes(8, "little") + payload_bytes.to_bytes(8, "little")
    return b"kvshm\0\0\0" + bytes([1, 0, 0, 0, kind, 0, 0, 0]) + numbers + bytes(32)


def test_the_key_segment(own):
    assert file_bytes(own, "key") == header(own, 1, 0) + own.secret + bytes(4000)


def test_the_pool_segment(own):
    with contextlib.closing(OwnedPool(own.epoch, 8192)) as pool:
        reader = Pool.open(own.epoch)
        assert reader.ready_bytes == 0
        pool.prepare_slice()
        reader.array[:3] = memoryview(b"abc")
    ready = (8192).to_bytes(8, "little")
    assert file_bytes(own, "l1") == header(own, 2, 8192) + ready + bytes(4024) + b"abc" + bytes(
        8189
    )


def test_a_ring_segment(own):
    with contextlib.closing(Ring.create(segment.name_of(own.epoch, "r"), own.epoch)) as ring:
        assert (ring.free.value, ring.filled.value) == (4, 0)
        assert file_bytes(own, "r") == header(own, 3, 8 << 20) + bytes(4032 + (8 << 20))


def test_a_header_that_is_not_the_expected_one_is_refused(own):
    good = header(own, 2, 100)
    assert segment.check_header(good, 4196, segment.Kind.POOL, own.epoch) == 100
    assert segment.check_header(good, 8192, segment.Kind.POOL, own.epoch) == 100  # it has shrunk
    for bad, size, pattern in [
        (good[:20], 4196, "no kvshm header"),
        (good[:8] + b"\2" + good[9:], 4196, "layout 2, but this side reads layout 1"),
        (header(own, 3, 100), 4196, "does not match"),
        (good, 4195, "does not match"),
    ]:
        with pytest.raises(Error, match=pattern):
            segment.check_header(bad, size, segment.Kind.POOL, own.epoch)


def test_a_request_on_the_wire():
    (frame,) = wire.encode_requests([(messages.Commit(4), 1)], 2, b"s", 3)
    assert frame == b"kvshm\x05\x91\x95\x01\x02\xc4\x01s\x03\x92\xa6Commit\x04"


def huge_bytes(address):
    maps = Path("/proc/self/smaps").read_text()
    return int(re.search(rf"(?ms)^{address:x}-.*?ShmemPmdMapped: +(\d+)", maps)[1]) << 10


@pytest.mark.parametrize("kernel_gives", [True, False])
def test_the_pool_takes_huge_pages_where_it_can_and_keeps_its_bytes(own, kernel_gives, monkeypatch):
    if not kernel_gives:
        monkeypatch.setattr(mapping, "_MADV_COLLAPSE", -1)  # unknown, as before Linux 6.1
    with contextlib.closing(OwnedPool(own.epoch, 69 << 20)) as pool:
        reader = Pool.open(own.epoch)
        pool.prepare_slice()
        reader.array[: 64 << 20] = 7
        pool.prepare_slice()
    reader.fault_in(0, reader.ready_bytes)
    assert reader.ready_bytes == 69 << 20
    assert reader.array[: 64 << 20].min() == 7 and not reader.array[64 << 20 :].any()
    found = [huge_bytes(each.address - segment.HEADER_BYTES) for each in (pool, reader)]
    if kernel_gives and not found[0]:
        pytest.skip("this kernel gave no huge page")
    assert found[1] == found[0]  # a client's page tables are as small as the server's
