import logging
from typing import Annotated

from typer import Context, Option
from typer.core import TyperCommand

from kvshm._cli import lmcache_flags
from kvshm.shm_layout.errors import Error
from kvshm.transport.address import DEFAULT_PORT, Address

log = logging.getLogger(__name__)

_HTTP_PORT = 8080


class Command(TyperCommand):
    """Hands the options that it does not know to `server`, which knows LMCache's."""

    allow_extra_args = True
    ignore_unknown_options = True


def server(
    context: Context,
    host: Annotated[str, Option(help="Where to listen for control messages.")] = "localhost",
    port: Annotated[int, Option(help="0 takes a free one.")] = DEFAULT_PORT,
    chunk_size: Annotated[int, Option(help="Tokens in a chunk.")] = 256,
    l1_size_gb: Annotated[float, Option(help="The pool's size in GiB.")] = 4.0,
    eviction_policy: Annotated[str, Option(help="LRU or adaptive.")] = "LRU",
    eviction_trigger_watermark: Annotated[float, Option(help="The share of L1 to use.")] = 1.0,
    http_host: Annotated[str, Option(help="Where to serve HTTP.")] = "127.0.0.1",
    http_port: Annotated[
        int, Option(help="For health, status and metrics; 0 is off.")
    ] = _HTTP_PORT,
    shm_group: Annotated[str | None, Option(help="Let this group's users connect.")] = None,
    l2: Annotated[
        str | None, Option(help="A second tier: file:///DIR or s3://BUCKET/PREFIX.")
    ] = None,
    l2_size_gb: Annotated[float | None, Option(help="The most GiB for an L2 directory.")] = None,
    l2_deadline_s: Annotated[float, Option(help="How long a lookup waits for L2.")] = 0.5,
) -> None:
    """Run the cache server."""
    from kvshm.server.config import Config
    from kvshm.server.main import run

    logging.basicConfig(level=logging.INFO, format="%(asctime)s kvshm %(levelname)s %(message)s")
    own_flags = (flag for parameter in context.command.params for flag in parameter.opts)
    for notice in lmcache_flags.explain(context.args, own_flags):
        log.warning("%s", notice)
    if l2 is None and l2_deadline_s != Config.l2_deadline_s:
        log.warning("--l2-deadline-s has no effect without --l2")
    config = Config(
        l1_size_gb,
        _address("--", host, port, DEFAULT_PORT),
        chunk_size,
        eviction_trigger_watermark,
        shm_group,
        http_address=_address("--http-", http_host, http_port, _HTTP_PORT) if http_port else None,
        l2_url=l2,
        l2_size_gb=l2_size_gb,
        l2_deadline_s=l2_deadline_s,
        eviction_policy=eviction_policy,
    )
    run(config)


def _address(prefix: str, host: str, port: int, default_port: int) -> Address:
    address = Address.parse(host, port)
    if port not in (default_port, address.port):
        raise Error(
            f"{prefix}host names port {address.port} and {prefix}port {port}; give only one"
        )
    return address
