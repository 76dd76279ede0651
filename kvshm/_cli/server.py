"""`kvshm server`: its flags. The server is imported only when the command runs."""

import logging
from typing import Annotated, Any

from typer import Context, Option

from kvshm._cli import lmcache_flags
from kvshm._cli.command import Command
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.address import DEFAULT_HTTP_PORT, DEFAULT_PORT

log = logging.getLogger(__name__)

_HTTP_PORT = str(DEFAULT_HTTP_PORT)


class ServerCommand(Command):
    """Hands the options that it does not know to `server`, which knows LMCache's."""

    allow_extra_args = True
    ignore_unknown_options = True


def _option(kind: str, meaning: str) -> Any:
    return Option(metavar=kind, help=meaning)


# All are text here, since typer would stop at the first that is no number.
def server(
    context: Context,
    host: Annotated[str, _option("ADDRESS", "Where to listen, or ipc:///PATH.")] = "localhost",
    port: Annotated[str, _option("PORT", "0 takes a free one.")] = str(DEFAULT_PORT),
    chunk_size: Annotated[str, _option("TOKENS", "The cache's unit.")] = "256",
    l1_size_gb: Annotated[
        str, _option("SIZE", "The pool: GiB, or such as 512MiB. If left out, a kept pool's size.")
    ] = "4",
    keep_l1: Annotated[str | None, _option("NAME", "Keep the pool for the next server.")] = None,
    eviction_policy: Annotated[str, _option("NAME", "LRU or adaptive.")] = "LRU",
    eviction_trigger_watermark: Annotated[str, _option("SHARE", "How much of L1 to use.")] = "1.0",
    retained_share: Annotated[
        str, _option("SHARE", "The most of L1 for retained prompts.")
    ] = "0.5",
    http_host: Annotated[str, _option("ADDRESS", "Where to serve HTTP.")] = "127.0.0.1",
    http_port: Annotated[str, _option("PORT", "For health and metrics; 0 is off.")] = _HTTP_PORT,
    shm_group: Annotated[str | None, _option("GROUP", "Let its users connect.")] = None,
    l2: Annotated[
        str | None, _option("URL", "A second tier: file:///DIR, s3://BUCKET or valkey://HOST.")
    ] = None,
    l2_size_gb: Annotated[str | None, _option("SIZE", "The most for an L2 directory.")] = None,
    l2_deadline_s: Annotated[
        str | None, _option("SECONDS", "Wait this long for L2, not while it beats the prefill.")
    ] = None,
    log_level: Annotated[str, _option("LEVEL", "debug, info, warning or error.")] = "info",
) -> None:
    """Run the cache server."""
    from kvshm.server.process import logs
    from kvshm.server.process.main import run
    from kvshm.server.process.options import Options, flag_of

    source = context.get_parameter_source("l1_size_gb")
    options = Options(context.params, is_size_given=bool(source and source.name != "DEFAULT"))
    notices, faults = lmcache_flags.explain(context.args, map(flag_of, context.params))
    faults = options.faults + faults
    if faults:
        raise Error(*faults)
    with logs.to_stderr(options.log_level, "%(asctime)s kvshm %(levelname)s %(message)s"):
        for notice in notices + options.notices:
            log.warning("%s", notice)
        run(options.config)
