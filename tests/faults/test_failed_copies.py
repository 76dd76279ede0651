"""A copy that raises halfway fails its transfer, whichever route, side and direction it has."""

import pytest

import kvshm
from tests.faults import traps
from tests.faults.engine import PROMPT_TOKENS, Engine, method
from tests.support.routes import ROUTES
from tests.support.servers import wait_until

CACHED, NEW = 1, 2


def cases():
    for route in ROUTES:
        for step in traps.steps_of(*route.values):
            if step.moment == "copying":
                yield pytest.param(*route.values, step, id=f"{route.id}-{step}", marks=route.marks)


@pytest.mark.parametrize(("route", "step"), list(cases()))
def test_a_failed_copy_is_an_error_and_leaves_no_wrong_bytes(server, start_client, route, step):
    client = start_client(route, 64)
    client.run(method("recover"), CACHED)
    (server if step.side == "server" else client).run(traps.arm, "copying", step.subject, "raise")

    action = ("store", NEW) if step.subject == "store" else ("load", CACHED)
    (outcome,) = client.run(method("attempt"), action)  # a load checks every byte that it reports
    assert isinstance(outcome, kvshm.Error)

    wait_until(lambda: server.status()["leased_chunks"] == 0)
    assert server.status()["loaded_tokens_total"] == PROMPT_TOKENS  # the first load alone
    with Engine(server.url, width=64) as other:
        assert (other.load(CACHED), other.load(NEW)) == (PROMPT_TOKENS, 0)
    client.run(method("recover"), NEW)
