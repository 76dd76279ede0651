"""The `kvshm` command."""

import sys

import typer

from kvshm._cli import server, status
from kvshm.shm_layout.errors import Error

app = typer.Typer(
    help="A shared-memory KV cache for the vLLM engines of one host.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(server.server)
app.command()(status.status)
app.command()(status.clear)


def main() -> None:
    try:
        app(prog_name="kvshm")
    except Error as error:
        sys.exit(f"kvshm: {error}")
