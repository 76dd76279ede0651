"""Bad input and driver errors fail one request, by name. Nothing shows, and others carry on."""

import numpy as np
import pytest
from msgspec.structs import replace

import kvshm
from kvshm.connector import tensors
from kvshm.transport.client.channel import Refused
from kvshm.transport.client.session import Session
from kvshm.transport.cuda import ipc
from kvshm.transport.protocol import messages as m
from tests.cuda import stand_in
from tests.cuda.helpers import CUDA_IPC, WAIT_S, assert_round_trip
from tests.support.memory import tokens_of
from tests.support.routes import GPU_ROUTES
from tests.support.servers import wait_until

pytestmark = pytest.mark.cuda


def bad_exports(export):
    (allocation,) = export.allocations
    rows = np.frombuffer(export.regions[0], "<i8").reshape(-1, 4)

    def with_last_row(column, value):
        changed = rows.copy()
        changed[-1, column] = value
        return replace(export, regions=[changed.tobytes()])

    unopenable = replace(allocation, handle=bytes(64))
    yield replace(export, allocations=[unopenable]), "cuIpcOpenMemHandle failed with CUDA_ERROR_"
    yield replace(export, allocations=[allocation, unopenable]), "failed with CUDA_ERROR_"
    yield replace(export, allocations=[replace(allocation, size_bytes=1 << 40)]), "is smaller than"
    yield replace(export, device_uuid=bytes(16)), "does not see GPU"
    yield replace(export, regions=[export.regions[0][:-8]]), "malformed"
    yield replace(export, regions=[export.regions[0][:-32]]), "do not add up"
    outside = "a region lies outside its allocation"
    yield replace(export, num_blocks=1 << 40), outside
    reach = (export.num_blocks - 1) * rows[-1, 2] + rows[-1, 3]
    for column, values in enumerate(
        [(1, -1), (allocation.size_bytes - reach + 1, -1), (1 << 62, -1), (1 << 62, 0)]
    ):
        for value in values:
            yield with_last_row(column, value), outside


def test_a_bad_registration_is_refused_while_another_client_carries_on(server):
    kv, other = CUDA_IPC.kv(), CUDA_IPC.kv()
    paged = tensors.describe([[(tensor, 1) for tensor in kv.tensors]], kv.blocks)
    export = ipc.export_memory(paged.memory, paged.cuda_device())
    register = m.Register("bad", "bad", "cuda_ipc", 0, paged.memory.block_bytes)
    with CUDA_IPC.client(server, other) as client:
        for bad, reason in [*bad_exports(export), (None, "needs its handles")]:
            session = Session(server.address, WAIT_S)
            with pytest.raises(Refused, match=reason):
                session.call(replace(register, cuda=bad), m.Done)
            session.end(kvshm.Error("refused"))
        wait_until(lambda: server.status()["clients"] == 1)
        assert not stand_in.active() or stand_in.panel(server.process.pid).open_handles == 1
        assert_round_trip(client, other)
    assert "unexpectedly" not in server.log


@pytest.mark.stand_in
@pytest.mark.parametrize("route", GPU_ROUTES)
def test_a_driver_error_in_mid_copy_fails_that_request_alone(route, server, copying):
    kv = route.kv(order="LHNBC", layers=8, width=256)  # several batches, and several slots
    other, cached, failing = route.kv(), tokens_of(50, 512), tokens_of(51, 512)
    faults = [("cuMemcpyBatchAsync", 2), ("dma", 3000), ("cuEventSynchronize", 1)]
    with route.client(server, kv) as client, route.client(server, other) as bystander:
        client.store(cached, range(32)).result(WAIT_S)
        copying.copy_delay_us = 20_000  # so that earlier batches are still queued at the error
        for seed, (call, after) in enumerate(faults):
            if call == "cuEventSynchronize" and route.transport == "cuda_ipc":
                after = 0  # the compute fence is in another process
            for operation, tokens in ((client.store, failing), (client.retrieve, cached)):
                copying.fail(call, stand_in.ECC_UNCORRECTABLE, after)
                with pytest.raises(kvshm.Error, match="failed with CUDA_ERROR_ECC_UNCORRECTABLE"):
                    operation(tokens, range(32)).result(WAIT_S)
                assert copying.queued_copies == 0
                assert client.stats()["leased_chunks"] == 0
            assert (client.lookup(failing), client.lookup(cached)) == (0, 512)
            assert_round_trip(bystander, other, seed)
        assert_round_trip(client, kv, seed=51)
    assert copying.events == 0


@pytest.mark.stand_in
@pytest.mark.parametrize("call", ["cuEventCreate", "cuEventRecord", "cuEventSynchronize"])
def test_a_store_whose_fence_fails_is_not_made(server, call):
    kv, panel = CUDA_IPC.kv(), stand_in.panel()
    with CUDA_IPC.client(server, kv) as client:
        panel.fail(call, stand_in.ECC_UNCORRECTABLE)
        future = client.store(tokens_of(0, 512), range(32))  # which must not raise in the engine
        assert f"{call} failed with CUDA_ERROR_ECC_UNCORRECTABLE" in str(future.exception(WAIT_S))
        assert client.stats()["used_bytes"] == 0
        assert_round_trip(client, kv)
    assert panel.events == 0
