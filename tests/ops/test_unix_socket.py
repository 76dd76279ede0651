"""`--host ipc:///PATH`, and a server and a client that share nothing but /dev/shm."""

import contextlib
import grp
import os
import re
import stat
import sys

import pytest

import kvshm
from kvshm.connector.vllm.settings import Settings
from kvshm.transport.protocol.address import Address
from tests.faults.sandbox import Sandbox, private_shm, said, server_command, unshare, visit
from tests.support.servers import KVSHM, SMALL, assert_refused, run_kvshm, wait_until

URL = "ipc:///dev/shm/kvshm.sock"
GPU_CLIENT = """
import sys, types
from tests.cuda import stand_in
from tests.cuda.helpers import assert_round_trip
from tests.support.routes import Route
import logging; logging.basicConfig(level="INFO")
stand_in.active() and stand_in.library()
route = Route("auto", on_gpu=True)
with route.client(types.SimpleNamespace(url=sys.argv[1]), kv := route.kv()) as client:
    assert_round_trip(client, kv)
"""


@pytest.fixture
def url(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('s')}/Kv shm:1.sock"


def pod(*environment):
    """A command prefix for network, PID, IPC and mount namespaces of its own."""
    flags = "--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"
    return [*unshare(*flags), "env", *environment]


@pytest.mark.parametrize("text", [URL, " IPC:///dev/shm//kvshm.sock ", "ipc:/dev/shm/kvshm.sock"])
def test_the_connector_takes_the_form_wherever_it_takes_a_host(text):
    for key, value in ("kvshm.host", text), ("lmcache.mp.server_urls", [text]):
        settings = Settings.parse({key: value})
        assert (settings.address.url, settings.notices) == (URL, ())


@pytest.mark.parametrize(
    ("text", "says"),
    [("ipc://", "three slashes"), ("ipc://dev/shm/a", "three"), ("ipc:///" + "é" * 54, "107")],
)
def test_a_path_that_cannot_be_a_socket_is_refused(text, says):
    with pytest.raises(kvshm.Error, match=says):
        Address.parse(text)


def test_the_socket_is_its_owners_and_lasts_as_long_as_its_server(url):
    path = Address.parse(url).path
    with kvshm.serve(1 / 32, host=url), kvshm.connect(url) as client:
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
        assert_refused(run_kvshm(*SMALL, "--host", url), "in use.*another --host")
        assert client.stats()["chunks"] == 0
        assert run_kvshm("clear", "--url", url).returncode == 0
    assert not os.path.exists(path)
    assert_refused(run_kvshm("status", "--url", url), re.escape(f"kvshm server --host '{url}'"))


def test_the_socket_is_shared_with_the_group(url):
    gid = grp.getgrall()[-1].gr_gid if os.geteuid() == 0 else os.getgid()
    with kvshm.serve(1 / 32, host=url, shm_group=gid):
        found = os.stat(Address.parse(url).path)
    assert (stat.S_IMODE(found.st_mode), found.st_gid) == (0o660, gid)


def test_a_file_at_the_path_is_left_alone_and_a_missing_directory_is_named(tmp_path_factory):
    (notes := tmp_path_factory.mktemp("s") / "notes").write_text("mine")
    for path, says in (notes, "File exists"), (notes.parent / "no/s", "No such file"):
        with pytest.raises(kvshm.Error, match=says):
            kvshm.serve(1 / 32, host=f"ipc://{path}")
    assert notes.read_text() == "mine"


@contextlib.contextmanager
def node(tmp_path):
    """A host with a /dev/shm of its own, and a server in a pod that sees no GPU."""
    with Sandbox(tmp_path, private_shm(256)) as host:
        server = pod("-u", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES=")
        server += server_command(64, "--host", URL)

        def start():
            said(process := host.start(*server), "listening on " + URL)
            return process

        yield host, start


def test_pods_that_share_only_dev_shm_cache_and_outlive_each_other(tmp_path):
    with node(tmp_path) as (host, start_server):

        def clients():
            status = host.run(*pod(), *KVSHM, "status", "--json", "--url", URL).stdout
            return (found := re.search(r'"clients": (\d+)', status)) and int(found[1])

        server = start_server()
        client = host.start(*pod(), *visit(URL, "mapped", "ring", "wait"))
        said(client, "mapped works\nring works")
        server.kill()  # which leaves its socket behind
        wait_until(lambda: clients() is None)
        start_server()
        wait_until(lambda: clients() == 2, 60)
        client.kill()
        wait_until(lambda: clients() == 0, 60)


@pytest.mark.cuda
def test_a_gpu_worker_takes_mapped_to_a_server_in_a_pod_without_a_gpu(tmp_path):
    with node(tmp_path) as (host, start_server):
        start_server()
        result = host.run(*pod(), sys.executable, "-c", GPU_CLIENT, URL)
    assert result.returncode == 0, result.stderr
    assert f"connected to {URL} on mapped (cuda_ipc failed" in result.stderr
