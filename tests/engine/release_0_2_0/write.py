"""How release 0.2.0 wrote the data in this folder. Never run it on later code.

Into a built checkout of commit 14073f3, copy this folder, `release_0_1_0/cases.py`, and `kept.py`
and `releases.py` of `tests/support`. There, run `python -m tests.engine.release_0_2_0.write`.
"""

import json
import tempfile
from pathlib import Path

from tests.engine.harness import Host
from tests.engine.release_0_2_0 import cases, weightless
from tests.l2.support import flushed
from tests.support import kept, releases
from tests.support.servers import ServerProcess


def store_everywhere(host, server, tokens):
    for name in cases.ENGINES:
        (reply,) = cases.ask(host, name, [tokens], server.url)
        assert reply.cached_tokens == 0
    for name in cases.LIBRARY_KV:
        with cases.library_client(server.url, name) as (client, _):
            assert client.store(tokens, cases.BLOCK_IDS).result(60) == cases.HIT_TOKENS


def write_entries(scratch):
    with Host(scratch / "engines") as host, kept.own_name() as name:
        server = ServerProcess(scratch / "log", "--keep-l1", name, **cases.SERVER)
        try:
            store_everywhere(host, server, cases.IN_KEPT_POOL)
        finally:
            server.close()
        kept.pack(name, cases.KEPT_POOL)

        url = (cases.FOLDER / "l2").as_uri()
        server = ServerProcess(scratch / "log", "--l2", url, **cases.SERVER)
        try:
            store_everywhere(host, server, cases.IN_L2)
            flushed(server)
        finally:
            server.close()


def identities_and_keys(scratch, release):
    with Host(scratch, releases.sharing_environment(release)) as host, host.fork() as process:
        return cases.identities(process, release), weightless.stored_objects(host, release, scratch)


if __name__ == "__main__":
    identities, keys = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        write_entries(Path(scratch))
        for release in releases.RELEASES:
            identities[release], keys[release] = identities_and_keys(
                Path(scratch, release), release
            )
    cases.IDENTITIES.write_text(json.dumps(identities, indent=1) + "\n")
    cases.KEYS.write_text(json.dumps(keys, indent=1) + "\n")
