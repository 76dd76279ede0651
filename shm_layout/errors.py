import logging
import traceback

log = logging.getLogger(__name__)


class Error(Exception):
    """The base of every kvshm error. Its message names the cause and the remedy."""


def bare(error: BaseException) -> Error:
    """A copy to keep or to raise again. It has no frames, which may hold a dead server's pool."""
    if isinstance(error, Error):
        return type(error)(*error.args)
    log.error("kvshm: an unexpected fault\n%s", "".join(traceback.format_exception(error)))
    return Error(f"kvshm failed with {error!r}; its log has the details")
