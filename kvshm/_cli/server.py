import logging
from typing import Annotated

from typer import Option

from kvshm.shm_layout.errors import Error
from kvshm.transport.address import DEFAULT_PORT, Address


def server(
    host: Annotated[str, Option(help="Where to listen for control messages.")] = "localhost",
    port: Annotated[int, Option(help="0 takes a free one.")] = DEFAULT_PORT,
    chunk_size: Annotated[int, Option(help="Tokens in a chunk.")] = 256,
    l1_size_gb: Annotated[float, Option(help="The pool's size in GiB.")] = 4.0,
    eviction_policy: Annotated[str, Option(help="Only LRU.")] = "LRU",
    eviction_trigger_watermark: Annotated[float, Option(help="The share of L1 to use.")] = 1.0,
    http_port: Annotated[int, Option(help="For health, status and metrics; 0 is off.")] = 8080,
    shm_group: Annotated[str | None, Option(help="Let this group's users connect.")] = None,
) -> None:
    """Run the cache server."""
    from kvshm.server.config import Config
    from kvshm.server.main import run

    logging.basicConfig(level=logging.INFO, format="%(asctime)s kvshm %(levelname)s %(message)s")
    if eviction_policy.strip().upper() != "LRU":
        raise Error(f"kvshm has no {eviction_policy!r} eviction; use --eviction-policy LRU")
    address = Address.parse(host, port)
    run(Config(l1_size_gb, address, chunk_size, eviction_trigger_watermark, shm_group))
