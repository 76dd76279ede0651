"""The `kvshm` command."""

import io
import sys
from typing import Annotated

import typer

from kvshm._cli import bench, doctor, lmcache_flags, server, status, verify
from kvshm._cli.command import Command
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import RELEASE

app = typer.Typer(
    help="A shared-memory KV cache for the vLLM engines of one host.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # boxes and colours would cut flags up, for a reader and for grep
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command(cls=server.ServerCommand)(server.server)
app.command(cls=Command)(status.status)
app.command(cls=Command)(status.clear)
app.command(cls=Command)(doctor.doctor)
app.command(cls=Command)(bench.bench)
app.command(cls=verify.VerifyCommand)(verify.verify)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvshm {RELEASE}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the release and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a client's name may be outside the encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        lmcache_flags.check_command(sys.argv[1:])
        app(prog_name="kvshm")
    except Error as error:
        sys.exit("\n".join(f"kvshm: {status.printable(fault)}" for fault in error.args))
    except ModuleNotFoundError as error:  # as in an installation of the server alone
        sys.exit(f"kvshm: this command needs the package {error.name}; install it with pip")
