import logging
from typing import Annotated

from typer import Context, Option
from typer.core import TyperCommand

from kvshm._cli import lmcache_flags
from kvshm.shm_layout.errors import Error
from kvshm.transport.address import DEFAULT_HTTP_PORT, DEFAULT_PORT

log = logging.getLogger(__name__)


class Command(TyperCommand):
    """Hands the options that it does not know to `server`, which knows LMCache's."""

    allow_extra_args = True
    ignore_unknown_options = True


def server(
    context: Context,
    host: Annotated[str, Option(help="Where to listen: an address, or ipc:///PATH.")] = "localhost",
    port: Annotated[int, Option(help="0 takes a free one.")] = DEFAULT_PORT,
    chunk_size: Annotated[int, Option(help="Tokens in a chunk.")] = 256,
    l1_size_gb: Annotated[
        str, Option(metavar="SIZE", help="The pool's size: GiB, or such as 512MiB.")
    ] = "4",
    keep_l1: Annotated[
        str | None, Option(metavar="NAME", help="Keep the pool for the next server of this name.")
    ] = None,
    eviction_policy: Annotated[str, Option(help="LRU or adaptive.")] = "LRU",
    eviction_trigger_watermark: Annotated[float, Option(help="The share of L1 to use.")] = 1.0,
    http_host: Annotated[str, Option(help="Where to serve HTTP.")] = "127.0.0.1",
    http_port: Annotated[
        int, Option(help="For health, status and metrics; 0 is off.")
    ] = DEFAULT_HTTP_PORT,
    shm_group: Annotated[str | None, Option(help="Let this group's users connect.")] = None,
    l2: Annotated[
        str | None, Option(help="A second tier: file:///DIR or s3://BUCKET/PREFIX.")
    ] = None,
    l2_size_gb: Annotated[
        str | None, Option(metavar="SIZE", help="The most for an L2 directory.")
    ] = None,
    l2_deadline_s: Annotated[float, Option(help="How long a lookup waits for L2.")] = 0.5,
    log_level: Annotated[str, Option(help="debug, info, warning or error.")] = "info",
) -> None:
    """Run the cache server."""
    from kvshm.server import logs
    from kvshm.server.main import run
    from kvshm.server.options import Options, flag_of

    options = Options(context.params)
    notices, faults = lmcache_flags.explain(context.args, map(flag_of, context.params))
    if faults := options.faults + faults:
        raise Error(*faults)
    with logs.to_stderr(options.log_level, "%(asctime)s kvshm %(levelname)s %(message)s"):
        for notice in notices + options.notices:
            log.warning("%s", notice)
        run(options.config)
