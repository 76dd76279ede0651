"""What servers leave in /dev/shm, and what they say where it is small, separate or limited."""

import signal

import pytest

from tests.faults import traps
from tests.faults.engine import PROMPT_TOKENS, RING, Engine, method
from tests.faults.sandbox import (
    Sandbox,
    assert_one_message,
    private_shm,
    said,
    server_command,
    unshare,
    url_of,
    visit,
)
from tests.support.servers import KVSHM, wait_until

DOCKER_MIB = 64


@pytest.fixture
def container(tmp_path):
    with Sandbox(tmp_path, private_shm(DOCKER_MIB)) as sandbox:
        yield sandbox


def test_ten_kills_and_a_clean_stop_leave_nothing(server):
    with Engine(server.url, RING, width=64) as own:
        for cycle in range(10):
            own.recover(cycle)
            server.kill()
            server.start()
            wait_until(lambda: len(server.shm_names()) == 2)  # rings lose their names when held
        assert server.terminate() == 0
        assert server.shm_names() == []


def test_rings_that_still_had_names_are_reclaimed_too(server, start_client):
    child = start_client(RING)
    child.run(traps.arm, "heard", "Register")
    child.begin(method("attempt"), ("register",))
    wait_until(child.is_stopped)
    assert len(server.shm_names()) == 8  # the key, L1, two rings and four semaphores
    server.kill()
    server.start()
    wait_until(lambda: len(server.shm_names()) == 2)


def test_a_starting_server_leaves_a_stopped_one_alone(server, start_server):
    with Engine(server.url, width=64) as own:
        own.store(1)
    names = server.shm_names()
    server.pause()
    start_server()
    server.resume()
    assert server.shm_names() == names
    with Engine(server.url, width=64) as own:
        assert own.load(1) == PROMPT_TOKENS


def test_a_pool_too_large_for_dev_shm_gets_one_message(container):
    result = container.run(*server_command(1024))
    assert_one_message(result, "does not fit", "/dev/shm", "--shm-size", "--l1-size-gb")
    assert container.shm_names() == []


def test_rings_that_do_not_fit_get_one_message_and_the_server_goes_on(container):
    server = container.start_server(52)
    url = url_of(server)
    assert_one_message(container.run(*visit(url, "ring")), "cannot create", "--shm-size")
    assert container.run(*visit(url, "mapped")).stdout == "mapped works\n"
    server.terminate()
    assert server.wait(60) == 0
    assert container.shm_names() == []


def test_a_client_with_another_dev_shm_is_told_to_share_it(server, container):
    for command in (visit(server.url, "mapped"), [*KVSHM, "status", "--url", server.url]):
        assert_one_message(container.run(*command), "--ipc=host")


def test_a_server_waits_for_the_room_that_its_predecessors_client_holds(container):
    first = container.start_server(48)
    client = container.start(*visit(url_of(first), "mapped", "wait"))
    said(client, "mapped works")
    client.send_signal(signal.SIGSTOP)  # so it keeps the old pool mapped
    first.kill()
    first.wait()
    second = container.start_server(48)
    said(second, "reclaimed")
    assert container.shm_names() == [] and "listening" not in second.log()
    client.send_signal(signal.SIGCONT)
    assert container.run(*visit(url_of(second), "mapped")).stdout == "mapped works\n"


def test_separate_pid_namespaces_work(tmp_path):
    own_pids = unshare("--pid", "--fork", "--kill-child")  # each process is number 1
    with Sandbox(tmp_path, private_shm(256)) as host:
        url = url_of(host.start_server(32, prefix=own_pids))
        names = host.shm_names()
        client = host.start(*own_pids, *visit(url, "mapped", "ring", "wait"))
        said(client, "mapped works\nring works")
        url_of(host.start_server(32, prefix=own_pids))
        assert set(names) < set(host.shm_names())

        def clients():
            return host.run(*KVSHM, "status", "--json", "--url", url).stdout

        assert '"clients": 2' in clients()
        client.kill()
        wait_until(lambda: '"clients": 0' in clients(), 60)


@pytest.mark.parametrize(
    ("folder", "limit_file", "usage_file", "controller"),
    [
        (".", "memory.max", "memory.current", "0::"),
        (".", "memory.high", "memory.current", "0::"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ":memory:"),
    ],
    ids=["v2", "v2_high", "v1"],
)
def test_a_cgroup_memory_limit_gets_one_message(
    tmp_path, folder, limit_file, usage_file, controller
):
    with open("/proc/self/cgroup") as membership:
        if controller not in membership.read():
            pytest.skip("this process is in no cgroup of that version")
    fake_files = (
        f"mount -t tmpfs tmpfs /sys/fs/cgroup; mkdir -p /sys/fs/cgroup/{folder}; "
        f"cd /sys/fs/cgroup/{folder}; echo {100 << 20} > {limit_file}; "
        f"echo {50 << 20} > {usage_file}; echo 'anon 1' > memory.stat"
    )
    with Sandbox(tmp_path, f"{private_shm(256)}; {fake_files}") as container:
        remedy = "MemoryHigh" if limit_file == "memory.high" else "--memory"
        result = container.run(*server_command(49.7))  # but for page tables and index, it fits
        assert_one_message(result, "cgroup memory limit", remedy)
        assert container.shm_names() == []
        url_of(container.start_server(32))
