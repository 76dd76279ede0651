"""A kept pool's records. Users' pools have these bytes, so a change needs a new version."""

import os
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvshm.shm_layout import kept
from kvshm.shm_layout.records import Records
from kvshm.shm_layout.segment import Kind

POOL_ID, POOL_BYTES = 0x1122334455667788, 1 << 25
FREE_CELL = b"kvshfree" + bytes(120)


class File:
    def __init__(self, contents=None, kind=Kind.ENTRIES):
        self._file = open(os.memfd_create("records"), "r+b", buffering=0)  # noqa: SIM115
        fd = self._file.fileno()
        self._file.write(contents) if contents else Records.begin(fd, kind, POOL_ID, POOL_BYTES)
        self.records = Records(fd, kind, POOL_ID, POOL_BYTES)
        self.found, self.damaged = self.records.scan()

    def read(self):
        return os.pread(self._file.fileno(), 1 << 24, 0)

    def __del__(self):
        self._file.close()


def test_the_header_and_the_cells():
    file, long = File(), bytes(range(150))
    place, seal = file.records.draft(b"abc", stamp=7)
    file.records.words[place] = seal
    assert [place, file.records.write(long)] == [512, 528]
    header = bytes.fromhex(
        "6b7673686d000000 01000000 04000000 8877665544332211 0000000200000000 0010010000000000"
    )
    cells = [
        bytes.fromhex("40231207 03000000 0700000000000000") + b"abc" + bytes(109),
        struct.pack("<IIQ104sQ", zlib.crc32(long, 528), 150, 0, long[:104], 544),
        struct.pack("<8sQ104sQ", b"kvshfree", 0, long[104:], 0),
    ]
    assert file.read() == header.ljust(4096, b"\0") + b"".join(cells) + 509 * FREE_CELL


def test_a_hold_has_a_larger_cell():
    file = File(kind=Kind.LEASES)
    assert [file.records.write(bytes(1008)) for _ in range(2)] == [512, 640]
    assert file.read()[12] == 5


@pytest.mark.parametrize(
    ("record", "golden"),
    [
        (kept.EntryRecord(b"k", b"p", b"e"), "94 00 c4016b c40170 c40165"),
        (kept.LeaseRecord(1 << 40, 3, True, b"e"), "95 01 cf0000010000000000 03 c3 c40165"),
        (kept.SettingsRecord(256), "92 02 cd0100"),
        (kept.LabelRecord(b"n", "é"), "93 03 c4016e a2c3a9"),
        (kept.RetentionRecord("a", 1.5, [b"k"]), "94 04 a161 cb3ff8000000000000 91c4016b"),
    ],
)
def test_a_record(record, golden):
    assert kept.encode(record) == bytes.fromhex(golden)


@given(st.lists(st.integers(-9, 400) | st.just(70_000), max_size=30), st.randoms())
def test_a_reader_finds_what_was_written_and_not_erased(steps, chance):
    file, expected = File(), {}
    for step in steps:
        if step > 0:
            record = (chance.randbytes(7) * step)[:step]
            expected[file.records.write(record)] = record
        elif step == 0:
            file = File(file.read())
        elif expected:
            file.records.erase(place := chance.choice(list(expected)))
            del expected[place]
    again = File(file.read())
    assert (again.found, again.damaged) == (expected, [])


def test_no_damage_changes_a_record_or_loses_one_unseen():
    file = File()
    expected = {file.records.write(it): it for it in (b"short", b"long" * 70, b"last")}
    file.records.erase(file.records.write(b"erased"))
    sound, used = file.read(), range(4096, 4096 + 7 * 128)
    flipped = [sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :] for at in used]
    wiped = [sound[:at] + bytes(128) + sound[at + 128 :] for at in used[::128]]
    moved = [sound[:at] + sound[4096:4224] + sound[at + 128 :] for at in used[128::128]]
    for contents in *flipped, *wiped, *moved, *(sound[:at] for at in used[::50]):
        found = File(contents)
        assert found.found.items() <= expected.items()
        assert found.found == expected or (found.damaged and File(found.read()).damaged)
