import logging
import logging.handlers
import random

import pytest


@pytest.fixture
def host():
    # Late, as these import vLLM, which most runs of the tests do without.
    from tests.simulation.serving import CHUNK  # isort: skip
    from tests.simulation.host import Host

    with Host(random.Random(0), CHUNK).installed() as host:
        yield host


@pytest.fixture
def lines():
    log, handler = logging.getLogger("kvshm"), logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING)
    yield lambda: [record.getMessage() for record in handler.buffer]
    log.removeHandler(handler)
    log.setLevel(level)
