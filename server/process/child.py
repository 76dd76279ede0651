"""The process behind `kvshm.serve`: its parent's id and its options in, one line of JSON back."""

import dataclasses
import json
import logging
import os
import sys

from kvshm.server.process import logs
from kvshm.server.process.main import run
from kvshm.server.process.options import Options
from kvshm.shm_layout.errors import Error

log = logging.getLogger(__name__)


def main() -> None:
    parent_pid, options = int(sys.argv[1]), Options(*json.loads(os.environ["_KVSHM_OPTIONS"]))
    try:
        if options.faults:
            raise Error("\n".join(options.faults))
        with logs.to_stderr(options.log_level, "kvshm server: %(message)s"):
            for notice in options.notices:
                log.warning("%s", notice)
            config = dataclasses.replace(options.config, parent_pid=parent_pid)
            run(config, lambda address: print(json.dumps({"url": address.url}), flush=True))
    except Error as error:
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)
