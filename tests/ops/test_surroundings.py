"""What goes on around a server: its log's reader, its descriptors, its files and its signals."""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

import kvshm
from kvshm.server.l1 import L1
from kvshm.server.net import http
from kvshm.server.net.control_socket import ControlSocket
from kvshm.server.process import logs
from kvshm.server.service import Service
from kvshm.shm_layout import segment
from kvshm.transport.protocol.address import Address
from tests.faults.children import Server, descriptors
from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import KVSHM, SMALL, free_port, run_kvshm, wait_until

FEW_DESCRIPTORS = ["sh", "-c", 'ulimit -n 64; exec "$@"', "-"]
SERVE = "import kvshm; server = kvshm.serve(1 / 16, log_level='info'); input(); server.close()"


def health(port):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=20)) as probe:
        probe.request("GET", "/healthcheck")
        response = probe.getresponse()
        return response.status, json.load(response).get("error", "")


def silent_connections(stack, port, count):
    return [
        stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(count)
    ]


def assert_idle(pid):
    """By processor time, against this thread's own spinning, so that a busy host does no harm."""

    def used_s():
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before, end = used_s(), time.thread_time() + 0.3
    while time.thread_time() < end:
        pass
    assert used_s() - before < 0.1


@contextlib.contextmanager
def unread(command):
    """A server whose log's pipe and queue are full. Yields it and the lines that it has logged."""
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        try:
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            while not (listening := re.search(r"listening on (\S+)", process.stderr.readline())):
                assert process.poll() is None
            kv, lines = PagedKV(), logs.MAX_LINES + 500
            with kvshm.connect(listening[1]) as client:
                client.register(kv.tensors)
                for _ in range(lines):
                    assert client.retrieve(tokens_of(0, 256), range(16)).result(20) == 0
                assert client.store(tokens_of(0, 256), range(16)).result(20) == 256
            yield process, lines
        finally:
            process.kill()


def test_a_log_that_nobody_reads_stops_neither_the_server_nor_its_exit():
    with unread([*KVSHM, *SMALL]) as (process, _):
        process.terminate()
        assert process.wait(20) == 0


def test_a_reader_that_resumes_is_told_how_many_lines_it_lost():
    with unread([sys.executable, "-c", SERVE]) as (process, lines):
        log = process.communicate("\n", 30)[1]
    (dropped,) = re.findall(r"dropped (\d+) log lines", log)
    # The others are for the store and for the client's leaving, and perhaps for the exit.
    assert int(dropped) > 0 and 0 <= log.count("a miss") + int(dropped) - lines <= 3


def test_silent_connections_do_not_starve_the_health_check(start_server):
    server = start_server("--http-port", port := free_port())
    before = descriptors(server.process.pid)
    with contextlib.ExitStack() as stack:
        for connection in silent_connections(stack, port, 5 * http.MAX_CONNECTIONS)[::2]:
            connection.sendall(b"GET /healthcheck HTTP/1.1\r\nHost:")
        assert [health(port) for _ in range(3)] == [(200, "")] * 3
        wait_until(lambda: descriptors(server.process.pid) <= before + http.MAX_CONNECTIONS, 3)
    assert "Traceback" not in server.log


@pytest.mark.parametrize("part", ["key", "l1"])
def test_health_fails_once_a_segment_is_deleted(start_server, part):
    server = start_server("--http-port", port := free_port())
    with Route("mapped").client(server, PagedKV()) as client:
        assert health(port) == (200, "")
        (segment.DIRECTORY / segment.name_of(server.epoch, part)).unlink()
        code, error = health(port)
        assert code == 503 and f"{part} has been deleted" in error
        with pytest.raises(kvshm.Error, match=r"has been deleted.*RemoveIPC"):
            kvshm.connect(server.url).stats()
        assert client.store(tokens_of(0, 256), range(16)).result(20) == 256
    assert server.stop() == 0
    assert server.log.count("no new client can connect") == 1


def test_a_server_short_of_descriptors_names_the_limit_and_recovers(start_server):
    server = start_server("--http-port", port := free_port(), launcher=FEW_DESCRIPTORS)
    with contextlib.ExitStack() as stack:
        clients = []
        with pytest.raises(kvshm.Error, match=r"server has nearly all of its 64.*ulimit -n"):
            for _ in range(64):
                clients.append(stack.enter_context(Route("mapped").client(server, PagedKV())))
        # Programs that never greet it use up the rest.
        silent_connections(stack, server.port, 80)
        silent_connections(stack, port, 20)
        assert "ulimit -n" in run_kvshm("status", "--url", server.url).stderr
        code, error = health(port)
        assert code == 503 and "ulimit -n" in error
        assert_idle(server.process.pid)
        assert clients[0].store(tokens_of(0, 256), range(16)).result(20) == 256
    wait_until(lambda: health(port)[0] == 200)
    assert server.status()["chunks"] == 1
    assert re.search(r"(?s)no new client can connect: .*ulimit -n.*can connect again", server.log)


def test_health_fails_while_the_server_has_all_the_clients_that_it_takes(tmp_path):
    with contextlib.closing(Server(tmp_path / "log")) as server:
        server.start("--http-port", port := free_port())
        server.run(exec, "from kvshm.server import sessions; sessions.MAX_SESSIONS = 1")
        with Route("mapped").client(server, PagedKV()):
            assert health(port) == (503, "the server has 1 clients, the limit; close some")
        wait_until(lambda: health(port) == (200, ""))


def test_connections_that_come_while_the_loop_is_away_do_not_block_the_exit(tmp_path):
    control = ControlSocket(Address(str(tmp_path / "s"), 0), None)
    for _ in range(2500):
        wait_until(lambda: knocks(control.address), 5)
    control.close()
    assert not (tmp_path / "s").exists()


def knocks(address):
    with contextlib.suppress(TimeoutError):
        return address.knock(1) is None


def post_for_ever():
    def again(post):
        post(lambda: again(post))

    def once(service):
        Service.tick = lambda _: None
        print("posted again", flush=True)
        again(service._post)

    Service.tick = once


def test_work_that_posts_more_work_lets_requests_in_between(tmp_path):
    with contextlib.closing(Server(tmp_path / "log")) as server:
        server.run(post_for_ever)
        wait_until(lambda: "posted again" in server.log)
        assert server.status()["chunks"] == 0


def stick_in(owner, name):
    """In a C call that no signal interrupts, as in a driver."""

    def stuck(*_):
        print("stuck now", flush=True)
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)

    setattr(owner, name, stuck)


@pytest.mark.parametrize(
    "where",
    [(Service, "tick"), pytest.param((L1, "close"), marks=pytest.mark.full)],
    ids=["loop", "clean-up"],
)
def test_a_second_signal_ends_a_server_that_is_stuck(tmp_path, where):
    with contextlib.closing(Server(tmp_path / "log")) as server:
        server.run(stick_in, *where)
        if where[0] is Service:
            wait_until(lambda: "stuck now" in server.log)
        os.kill(server.pid, signal.SIGTERM)
        wait_until(lambda: "stuck now" in server.log)
        time.sleep(0.2)  # or the kernel may merge the two
        assert server.is_alive()
        assert server.terminate() == 1
        assert "a second signal" in server.log and server.shm_names() == []
