"""Arbitrary bytes for the readers, arbitrary requests for the server, and the sanitized copier."""

import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import kvshm
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol import wire
from tests.faults import fuzz_readers, raw
from tests.faults.engine import PROMPT_TOKENS, Engine, assert_pool_is_whole
from tests.faults.raw import Raw
from tests.faults.sandbox import ROOT
from tests.support.servers import wait_until

patient = settings(suppress_health_check=list(HealthCheck), max_examples=150)

small = st.integers(0, 3)
counts = st.one_of(small, small, st.sampled_from([64, 4096, 1 << 31, 1 << 48]))
sizes = st.sampled_from([64, 64, 64, 0, 1, 1 << 16, 1 << 48])
groups = st.builds(m.Group, st.sampled_from([1, 1, 3, 1 << 20]), counts, st.tuples(sizes, sizes))
namespaces = st.builds(
    m.Namespace, st.just(b"fuzz"), st.just(16), st.lists(groups, min_size=1, max_size=2).map(tuple)
)
namespaces = st.one_of(st.just(raw.NAMESPACE), namespaces)
keys = st.one_of(small.map(raw.keys), st.just(bytes(48)), st.binary(max_size=40))
allocations = st.builds(m.Allocation, st.binary(min_size=64, max_size=64), counts)
blobs = st.lists(st.binary(max_size=32), max_size=2)
exports = st.builds(
    m.CudaExport, st.binary(max_size=16), st.lists(allocations), allocations, counts, blobs
)
labels = st.text(max_size=8)
registrations = st.builds(
    m.Register,
    labels,
    labels,
    st.sampled_from(["mapped", None, "cuda_ipc"]),  # a ring's copies would wait for their peer
    counts,
    st.lists(sizes, max_size=2).map(tuple),
    st.none() | exports,
    st.booleans(),
)
offers = st.lists(st.lists(counts, max_size=4), max_size=2)
bodies = st.one_of(
    small.map(raw.store),
    st.builds(m.Store, namespaces, keys, offers, counts, st.booleans()),
    st.builds(m.Retrieve, namespaces, keys, st.lists(counts, min_size=1, max_size=2)),
    st.builds(m.Lookup, namespaces, keys, st.booleans()),
    st.builds(m.Commit, counts),
    st.builds(m.Release, counts, st.booleans()),
    st.builds(m.Copy, small.map(raw.store), blobs, st.booleans()),
    st.sampled_from([m.Hello(), m.Probe(), m.Heartbeat(), m.Status(), m.Unregister()]),
    registrations,
)
# Chance alone seldom gets as far as a committed chunk and a lease on it.
_SOUND_START = raw.REGISTER, raw.store(2), m.Commit(0), m.Retrieve(raw.NAMESPACE, raw.keys(2), [0])
openings = st.tuples(registrations) | st.integers(1, 4).map(lambda steps: _SOUND_START[:steps])


@st.composite
def damaged(draw):
    data = bytearray(draw(st.sampled_from(fuzz_readers.seeds())))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(small)] = draw(st.binary(max_size=4))
    return bytes(data)


frames = st.one_of(damaged(), st.binary().map(raw.PREFIX.__add__), st.binary())


@patient
@given(bodies)
def test_a_request_decodes_to_itself(body):
    (request,) = wire.decode_requests(*wire.encode_requests([(body, 1)], 2, b"3", 4))
    assert (request.id, request.epoch, request.secret, request.session) == (1, 2, b"3", 4)
    assert wire.decode_body(request) == body


@settings(patient, max_examples=600)
@given(frames)
def test_any_bytes_are_read_soundly_or_refused(data):
    fuzz_readers.check(data)


@pytest.mark.parametrize(
    "body",
    [
        b"\x91" * 100_000 + b"\x00",
        b"\xdd\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\x91\xa1\xff",
    ],
    ids=["deep", "a vast array", "vast bytes", "not UTF-8"],
)
def test_a_body_that_would_exhaust_the_decoder_is_refused(body):
    with pytest.raises(kvshm.Error, match="malformed"):
        wire.decode_body(*wire.decode_requests(raw.PREFIX + b"\x91\x95\x01\x01\xc4\x00\x01" + body))


def test_a_server_answers_any_frame_once(server):
    with Raw(server) as peer:

        @patient
        @given(st.lists(frames, min_size=1, max_size=2))
        def send(parts):
            peer.socket.send_multipart(parts)
            assert isinstance(peer.receive().body, m.Refusal | m.Welcome)
            assert isinstance(peer.ask(m.Status()), m.Report)

        send()
    assert "Traceback" not in server.log


def test_a_server_answers_any_requests_once_and_keeps_other_clients_bytes(server):
    answers = set()

    @patient
    @given(openings, st.lists(bodies, min_size=4))
    def send(opening, requests):
        with Raw(server) as peer:
            leases = [0]
            for body in [*opening, *requests]:
                if getattr(body, "lease", len(leases)) < len(leases):  # one that it has been given
                    body = replace(body, lease=leases[-1 - body.lease])
                answer = peer.ask(body)
                assert "the server failed" not in getattr(answer, "reason", "")
                leases += filter(None, [getattr(answer, "lease", 0)])
                answers.add((type(body), type(answer), bool(getattr(answer, "chunks", 0))))
        assert bystander.load(1) in range(PROMPT_TOKENS + 1)

    with Engine(server.url, width=8) as bystander:
        bystander.store(1)
        send()
    assert {(m.Commit, m.Done, True), (m.Retrieve, m.Found, True)} <= answers
    wait_until(lambda: server.status()["clients"] == 0)
    assert_pool_is_whole(server)
    assert "Traceback" not in server.log


def test_the_copier_is_clean_under_address_sanitizer(tmp_path):
    compiler, library = os.environ.get("CC", "cc"), tmp_path / "_copier.so"
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no libasan")
    flags = "-O1 -g -shared -fPIC -pthread -fsanitize=address,undefined -fno-sanitize-recover=all"
    sources = ["-I", sysconfig.get_path("include"), ROOT / "transport/copy/_copier.c"]
    subprocess.run([compiler, *flags.split(), *sources, "-o", library], check=True, timeout=100)

    def workout(*arguments):
        command = [sys.executable, "-S", Path(__file__).with_name("copier_workout.py"), library]
        env = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
        return subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)

    result = workout()
    assert (result.returncode, result.stdout) == (0, "all pieces arrived\n"), result.stderr
    assert "ERROR: AddressSanitizer" in workout("overrun").stderr  # it is watching


@pytest.mark.full
@pytest.mark.timeout(300)
def test_two_minutes_of_coverage_guided_fuzzing_find_nothing(tmp_path, monkeypatch):
    extra = Path(sys.prefix, "extras", "atheris")
    monkeypatch.syspath_prepend(extra)
    if not importlib.util.find_spec("atheris"):
        pytest.skip("it needs atheris, which `make test-full` installs")
    monkeypatch.setenv("PYTHONPATH", str(extra), prepend=os.pathsep)
    flags = ["-max_total_time=120", "-max_len=1024", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    command = [sys.executable, "-m", "tests.faults.fuzz_readers", tmp_path, *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    print(re.search(r"#\d+\s+DONE\s+cov: .*", result.stderr)[0])
