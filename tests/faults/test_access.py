"""Only a process that can read the key segment gets further than a greeting."""

import os
import socket
import stat
import subprocess

import pytest

import kvshm
from kvshm.shm_layout import segment
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol import wire
from tests.faults import raw
from tests.faults.engine import PROMPT_TOKENS, Engine
from tests.faults.raw import GUARDED, Raw
from tests.faults.sandbox import Sandbox, assert_one_message, private_shm, url_of, visit
from tests.support.servers import ANY_UPTIME, KVSHM, SMALL, run_kvshm

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@pytest.mark.parametrize("secret", [b"", bytes(32)], ids=["none", "wrong"])
def test_without_the_secret_every_request_but_hello_is_refused(server, secret):
    assert {type(body) for body in GUARDED} | {m.Hello} == set(m.Body.__args__)
    with Raw(server) as peer:
        peer.ask(raw.REGISTER)
        peer.ask(m.Commit(peer.ask(raw.store(1)).lease))
        before, right, peer.secret = server.status(), peer.secret, secret
        for body in GUARDED:
            assert "secret" in peer.refusal(body)
        assert right not in wire.encode_replies([m.Reply(0, 0, peer.ask(m.Hello()))])
        assert server.status() == before | ANY_UPTIME and before["chunks"] == 1


def test_a_request_from_an_earlier_epoch_is_refused(server):
    old_epoch = server.epoch
    server.kill()
    server.start()
    with Raw(server) as peer:
        peer.ask(raw.REGISTER)
        peer.epoch = old_epoch
        for body in GUARDED:
            peer.send(body)
            reply = peer.receive()
            assert reply.epoch == server.epoch and "earlier run" in reply.body.reason


def test_segments_are_for_their_owner_alone(server):
    modes = [(segment.DIRECTORY / name).stat().st_mode for name in server.shm_names()]
    assert [stat.S_IMODE(mode) for mode in modes] == [0o600] * 2


@as_root
def test_another_user_is_told_how_to_get_access(tmp_path):
    with Sandbox(tmp_path, private_shm(64)) as host:
        url = url_of(host.start_server(32))
        assert_one_message(host.run(*visit(url, "as:4321:4321", "mapped")), "--shm-group")


@as_root
def test_shm_group_admits_its_members_and_nobody_else(tmp_path):
    with Sandbox(tmp_path, private_shm(64)) as host:
        url = url_of(host.start_server(32, "--shm-group", 4000))
        member = host.run(*visit(url, "as:4321:4000", "mapped", "ring"))
        assert member.stdout == "mapped works\nring works\n", member.stderr
        assert_one_message(host.run(*visit(url, "as:4321:4321", "mapped")), "--shm-group")


@as_root
def test_a_server_outside_its_shm_group_is_told_to_join_it():
    unprivileged = ["setpriv", "--bounding-set=-chown", "--inh-caps=-chown"]
    command = [*unprivileged, *KVSHM, *map(str, SMALL), "--shm-group", "4000"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode and "join that group" in result.stderr


def test_listening_on_every_address_works_and_grants_no_more(tmp_path):
    with Sandbox(tmp_path, f"{private_shm(64)}; ip link set lo up", "--net") as host:
        url = url_of(host.start_server(32, "--host", "0.0.0.0")).replace("127.0.0.1", "127.0.0.9")
        assert host.run(*visit(url, "mapped")).stdout == "mapped works\n"
        elsewhere = ["unshare", "--mount", "sh", "-c", f'{private_shm(1)}; exec "$@"', "-"]
        assert_one_message(host.run(*elsewhere, *KVSHM, "clear", "--url", url), "on one host")
        assert '"chunks": 1,' in host.run(*KVSHM, "status", "--json", "--url", url).stdout


def test_by_default_the_server_listens_on_one_loopback_address(server):
    with socket.socket() as other:
        other.bind(("127.0.0.9", server.port))  # in use, had it bound every address


def speak_another_protocol():
    m.VERSION += 1
    wire._PREFIX = b"kvshm" + bytes([m.VERSION])


def test_another_protocol_is_refused_by_name(server):
    server.run(speak_another_protocol)
    expected = f"protocol {m.VERSION + 1} and this side protocol {m.VERSION}; install the same"
    with pytest.raises(kvshm.Error, match=expected):
        kvshm.connect(server.url)
    assert_one_message(run_kvshm("status", "--url", server.url), expected)


def test_another_memory_layout_is_refused_by_name(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(segment, "VERSION", 99)
        with pytest.raises(kvshm.Error, match=r"layout \d+, but this side reads layout 99"):
            kvshm.connect(server.url)
    with Engine(server.url, width=64) as own:
        assert own.store(1) == PROMPT_TOKENS


def test_a_listener_that_is_not_kvshm_is_named_as_such():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(kvshm.Error, match="does not answer as a kvshm server"),
    ):
        kvshm.connect(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
