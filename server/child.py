"""The process behind `kvshm.serve`: settings in its argument, one line of JSON back."""

import json
import logging
import sys

from kvshm.server.config import Config
from kvshm.server.main import run
from kvshm.shm_layout.errors import Error
from kvshm.transport.address import Address


def main() -> None:
    logging.basicConfig(format="kvshm server: %(message)s")
    try:
        config = Config(address=Address("127.0.0.1", 0), **json.loads(sys.argv[1]))
        run(config, lambda address: print(json.dumps({"url": address.url}), flush=True))
    except Error as error:
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)
