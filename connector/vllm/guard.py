"""The boundary between vLLM and kvshm: no fault of the connector's may reach the engine.

vLLM has no way to go on after an exception in a connector, so every hook is wrapped here. The one
exception that passes is `BadSetting`, which stops the engine as it starts.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from kvshm.shm_layout.errors import Error

log = logging.getLogger(__name__)

Hook = TypeVar("Hook", bound=Callable[..., Any])


class BadSetting(Error):
    """The user has asked for something impossible, and should hear of it before any request."""


def guarded(fallback: Callable[[], object] = lambda: None) -> Callable[[Hook], Hook]:
    """Wrap a hook of a connector that has a `give_up` method.

    After an exception the connector gives up caching, and the hook runs once more, now on the
    uncached side, which still ends the jobs under way. If that fails too, vLLM gets `fallback()`.
    """

    def wrap(hook: Hook) -> Hook:
        last_try = answering(fallback)(hook)

        @functools.wraps(hook)
        def guard(connector: Any, *arguments: Any, **options: Any) -> Any:
            try:
                return hook(connector, *arguments, **options)
            except BadSetting:
                raise
            except Exception as error:
                answering()(connector.give_up)(error)
                return last_try(connector, *arguments, **options)

        return cast(Hook, guard)

    return wrap


def answering(fallback: Callable[[], object] = lambda: None) -> Callable[[Hook], Hook]:
    """Wrap a hook that has no connector to give up, so that it answers `fallback()` on a fault."""

    def wrap(hook: Hook) -> Hook:
        @functools.wraps(hook)
        def guard(*arguments: Any, **options: Any) -> Any:
            try:
                return hook(*arguments, **options)
            except BadSetting:
                raise
            except Exception:
                _log_once(hook.__name__)
                return fallback()

        return cast(Hook, guard)

    return wrap


def explain(error: Exception) -> str:
    """Why an engine runs uncached after this exception. An `Error` is itself such a reason."""
    if isinstance(error, Error):
        return str(error)
    return (
        f"the connector failed with {error!r}; restart the engine to cache again, and report the "
        "traceback in its log"
    )


@functools.cache
def _log_once(name: str) -> None:
    log.exception("kvshm: %s failed, and inference goes on without it", name)
