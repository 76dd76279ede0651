"""`kvshm doctor` where there is a CUDA driver."""

import pytest

from tests.cuda import stand_in
from tests.ops.test_commands import findings
from tests.support.servers import run_kvshm

pytestmark = pytest.mark.cuda


def test_doctor_checks_the_driver_pinning_and_an_ipc_round_trip(server):
    result = run_kvshm("doctor", "--url", server.url)
    assert result.returncode == 0, result.stdout
    for subject in "GPU driver", "pinning", "cuda_ipc route", "mapped from a GPU":
        assert findings(result)[subject].startswith("ok: "), result.stdout
    assert "'kvshm doctor' rank 0 registered on cuda_ipc" in server.log


def test_without_a_server_doctor_tries_ipc_with_one_of_its_own(nobody):
    found = findings(run_kvshm("doctor", "--url", nobody))
    assert found["server"].startswith("FAIL: ")
    assert found["cuda_ipc route"].startswith("ok: ")


@pytest.mark.stand_in
def test_doctor_warns_when_the_server_cannot_open_a_workers_memory(server):
    stand_in.panel(server.process.pid).fail("cuIpcOpenMemHandle", stand_in.INVALID_VALUE)
    finding = findings(run_kvshm("doctor", "--url", server.url))["cuda_ipc route"]
    assert finding.startswith("WARN: workers will take another route")
    assert "PID namespaces" in finding
