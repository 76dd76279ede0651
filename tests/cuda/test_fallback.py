"""`auto` settles for the next route and says why in a line. A named route fails for that reason."""

import functools
import logging

import pytest

import kvshm
from kvshm.transport.cuda import driver
from tests.cuda import stand_in
from tests.cuda.buffers import device_buffer
from tests.cuda.helpers import AUTO, CUDA_IPC, assert_round_trip, routes_in_use
from tests.support.memory import PagedKV
from tests.support.servers import wait_until

pytestmark = pytest.mark.cuda


@pytest.fixture
def assert_falls_back(caplog):
    def check(server, kv, *reasons):
        caplog.set_level(logging.INFO, "kvshm")
        with pytest.raises(kvshm.Error) as refusal, CUDA_IPC.client(server, kv):
            pass
        wait_until(lambda: not routes_in_use(server))
        caplog.clear()
        with AUTO.client(server, kv) as client:
            assert_round_trip(client, kv)
            wait_until(lambda: routes_in_use(server) == ["mapped"])
        (line,) = caplog.messages
        assert " on mapped (cuda_ipc failed: " in line
        for reason in reasons:
            assert reason in line and reason in str(refusal.value)
        if stand_in.active():
            panel = stand_in.panel(server.process.pid)
            assert (panel.open_handles, panel.streams) == (0, 0)

    return check


def test_auto_takes_cuda_ipc_where_it_can(server, caplog):
    caplog.set_level(logging.INFO, "kvshm")
    kv = AUTO.kv()
    with AUTO.client(server, kv) as client:
        assert_round_trip(client, kv)
        assert routes_in_use(server) == ["cuda_ipc"]
    assert caplog.messages == [f"kvshm: connected to {server.url} on cuda_ipc (the fastest route)"]


@pytest.mark.stand_in
def test_a_worker_that_cannot_pin_l1_takes_the_ring_with_a_warning(server, caplog):
    kv = PagedKV(functools.partial(device_buffer, vmm=True))
    stand_in.panel().fail("cuMemHostRegister", stand_in.OUT_OF_MEMORY)
    with AUTO.client(server, kv) as client:
        assert_round_trip(client, kv)
        assert routes_in_use(server) == ["ring"]
    assert "mapped failed: cuMemHostRegister failed with CUDA_ERROR_OUT_OF" in caplog.messages[-1]


@pytest.mark.stand_in
@pytest.mark.parametrize("query_fails", [False, True])
def test_vmm_memory_takes_mapped(server, assert_falls_back, query_fails):
    if query_fails:
        stand_in.panel().fail("cuPointerGetAttribute", stand_in.INVALID_VALUE, times=2)
    kv = PagedKV(functools.partial(device_buffer, vmm=True))
    assert_falls_back(server, kv, "VMM", "--no-enable-extensible-kv-cache", "expandable_segments")
    assert stand_in.panel(server.process.pid).contexts == 0


def test_a_server_that_sees_no_gpu_serves_through_mapped(start_server, assert_falls_back):
    server = start_server(env={"CUDA_VISIBLE_DEVICES": ""})
    assert_falls_back(server, AUTO.kv(), "CUDA_ERROR_NO_DEVICE", "--gpus all")


def test_a_server_without_a_driver_serves_through_mapped(start_server, assert_falls_back, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")  # hides any that the machine has
    server = start_server(env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert_falls_back(server, AUTO.kv(), "no usable CUDA driver", "--gpus all")


@pytest.mark.stand_in
def test_a_server_that_sees_other_gpus_serves_through_mapped(start_server, assert_falls_back):
    server, kv = start_server(env={"CUDA_VISIBLE_DEVICES": "1,2"}), AUTO.kv()
    missing = f"does not see GPU {driver.device_at(0).uuid.hex()}"
    assert_falls_back(server, kv, missing, "CUDA_VISIBLE_DEVICES")
    assert stand_in.panel(server.process.pid).contexts == 0


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("call", "code", "reasons"),
    [
        ("cuDevicePrimaryCtxRetain", stand_in.DEVICE_UNAVAILABLE, ["UNAVAILABLE", "exclusive"]),
        ("cuIpcOpenMemHandle", stand_in.INVALID_VALUE, ["INVALID_VALUE", "PID namespaces"]),
        ("cuMemcpyBatchAsync", stand_in.INVALID_VALUE, ["INVALID_VALUE", "KVSHM_CUDA_COPY=loop"]),
    ],
)
def test_a_driver_error_in_the_server_takes_mapped(server, assert_falls_back, call, code, reasons):
    stand_in.panel(server.process.pid).fail(call, code, times=1000)
    assert_falls_back(server, AUTO.kv(), call, *reasons)


@pytest.mark.stand_in
def test_a_test_copy_that_arrives_changed_takes_mapped(server, assert_falls_back):
    stand_in.panel(server.process.pid).lose_copies = 1
    assert_falls_back(server, AUTO.kv(), "test copy came back changed", "PID namespaces")


def test_a_bad_copy_setting_is_named(server, monkeypatch):
    monkeypatch.setenv("KVSHM_CUDA_COPY", "fast")
    reason = "KVSHM_CUDA_COPY is 'fast'; set it to batch or loop"
    with pytest.raises(kvshm.Error, match=reason), AUTO.client(server, AUTO.kv()):
        pass
