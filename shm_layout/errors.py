"""The one error that kvshm raises. It is here because every other part imports this package."""

import logging
import traceback

log = logging.getLogger(__name__)


class Error(Exception):
    """The base of every kvshm error. Its message names the cause and the remedy."""


def bare(error: BaseException) -> Error:
    """Copy an error without its traceback, whose frames could keep a dead server's pool mapped.

    An error that is not kvshm's own is logged, and becomes one.
    """
    if isinstance(error, Error):
        return type(error)(*error.args)
    log.error("kvshm: an unexpected fault\n%s", "".join(traceback.format_exception(error)))
    return Error(f"kvshm failed with {error!r}; its log has the details")
