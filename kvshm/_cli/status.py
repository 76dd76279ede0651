import json
from typing import Annotated

from typer import Option

from kvshm.transport import messages
from kvshm.transport.address import DEFAULT_URL, Address
from kvshm.transport.session import ask_once

Url = Annotated[str, Option(help="The server's address.")]


def status(
    url: Url = DEFAULT_URL, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
) -> None:
    """Show the server's fill, hit rate and clients."""
    report = ask_once(Address.parse(url), messages.Status(), messages.Report).status
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        for name, value in report.items():
            print(f"{name:22} {value!r}")


def clear(url: Url = DEFAULT_URL) -> None:
    """Empty the cache. Transfers under way end safely."""
    cleared = ask_once(Address.parse(url), messages.Clear(), messages.Done, timeout_s=30).chunks
    print(f"cleared {cleared} chunks")
