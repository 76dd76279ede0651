"""Eight clients under random faults. `pytest -m full -s tests/faults/test_soak.py` shows the tally.

Four clients live throughout and outlast many servers. The last server lives for the second half
and outlasts many clients. Growth is judged on those five processes.
"""

import collections
import os
import random
import re
import threading
import time
import traceback
from pathlib import Path

import pytest

import kvshm
from tests.faults import engine
from tests.faults.children import descriptors, mapped_segments, threads
from tests.faults.engine import assert_pool_is_whole
from tests.support.routes import ROUTES
from tests.support.servers import wait_until

DURATION_S = float(os.environ.get("KVSHM_SOAK_S", 600))
WIDTH = 64
PROMPTS = 40  # half as much again as the pool holds
# A lane's thread and a second socket are made when first needed, and allocators keep some memory.
SLACK = {"private_kib": 8192, "descriptors": 6, "threads": 4, "mappings": 0}

_tally = collections.Counter()


def work(seed, failures):
    def loop():
        chance = random.Random(seed)
        while True:
            time.sleep(chance.uniform(0, 0.3))
            action = chance.choice(["store", "load", "load", "lookup"])
            try:
                outcome = engine.own().attempt(("register",), (action, chance.randrange(PROMPTS)))
                assert engine.own().is_untouched()
            except Exception:
                with open(failures, "a") as file:
                    traceback.print_exc(file=file)
                return
            kind = "failed" if isinstance(outcome[-1], kvshm.Error) else bool(outcome[-1])
            _tally[f"{action} {({True: 'some', False: 'none'}).get(kind, kind)}"] += 1

    threading.Thread(target=loop, daemon=True).start()


def take_tally():
    taken = _tally.copy()
    _tally.subtract(taken)
    return taken


def footprint(pid):
    """The least of a few samples, since transfers are under way."""
    samples = []
    for _ in range(5):
        time.sleep(0.1)
        private_kib = int(
            re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        )
        samples.append((private_kib, descriptors(pid), threads(pid), len(mapped_segments(pid))))
    return dict(zip(SLACK, map(min, zip(*samples, strict=True)), strict=True))


@pytest.mark.full
@pytest.mark.cuda
@pytest.mark.parametrize("kept", [False, True], ids=["plain", "kept"])
@pytest.mark.timeout(DURATION_S + 300)
def test_a_soak_brings_no_wrong_byte_and_no_growth(server, start_client, tmp_path):
    chance, tally, failures = random.Random(0), collections.Counter(), tmp_path / "failures"
    failures.touch()

    def start(number):
        client = start_client(*ROUTES[number % len(ROUTES)].values, WIDTH)
        client.run(work, chance.random(), failures)
        return client

    def replace_client():
        number = chance.randrange(4, 8)
        tally.update(clients[number].run(take_tally))
        time.sleep(chance.uniform(0, 0.1))
        clients[number].close()
        clients[number] = start(number)

    def replace_server():
        assert "Traceback" not in server.log
        server.kill()
        time.sleep(chance.choice([0, 0, 2]))
        server.start()

    def replace_server_under_a_stopped_client():
        (client := chance.choice(clients)).pause()
        replace_server()
        time.sleep(chance.choice([0.2, 3]))
        client.resume()

    def pause(process):
        process.pause()
        time.sleep(chance.choice([0.2, 1, 4]))
        process.resume()

    def run_for(share, *faults):
        deadline = time.monotonic() + share * DURATION_S
        while time.monotonic() < deadline:
            time.sleep(chance.uniform(0, 2))
            fault = chance.choice(faults)
            fault()
            tally[fault.__name__] += 1
            assert not failures.read_text()
        for client in clients:
            await_transfer(client)
        wait_until(lambda: server.status()["clients"] == 8, 60)

    def await_transfer(client):
        """A client that is between two sessions would look smaller than it is."""
        tally.update(client.run(take_tally))
        since = collections.Counter()
        while since["load some"] + since["load none"] < 2:
            assert not failures.read_text()
            time.sleep(0.2)
            since.update(client.run(take_tally))
        tally.update(since)

    def pause_client():
        pause(chance.choice(clients))

    def pause_server():
        pause(server)

    clients = [start(number) for number in range(8)]
    survivable = [replace_client] * 6 + [pause_client, pause_server]
    restarts = [replace_server, replace_server_under_a_stopped_client] * 2
    run_for(0.15, *survivable, *restarts)
    before = {f"client {n}": footprint(clients[n].pid) for n in range(4)}
    run_for(0.35, *survivable, *restarts)
    run_for(0.1, *survivable)
    before["server"] = footprint(server.pid)
    run_for(0.4, *survivable)
    after = {f"client {n}": footprint(clients[n].pid) for n in range(4)}
    after["server"] = footprint(server.pid)

    for client in clients:
        tally.update(client.run(take_tally))
        client.kill()
    print(dict(sorted(tally.items())), *((n, before[n], after[n]) for n in before), sep="\n")
    assert not failures.read_text()
    assert "Traceback" not in server.log
    assert tally["load some"] > DURATION_S and tally["store some"] > DURATION_S / 4
    assert_pool_is_whole(server)
    for name in before:
        assert all(after[name][what] <= before[name][what] + SLACK[what] for what in SLACK), name
