"""A request's handler is a generator, so that it reads from top to bottom even where it waits.

It yields its answer, or a `Pause`: a function that arranges for it to be resumed, on the loop's
thread. Whatever it does or raises, exactly one answer goes out.
"""

import functools
import logging
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import Answer, Refusal

log = logging.getLogger(__name__)

T = TypeVar("T")
Respond = Callable[[Answer], None]
Resume = Callable[..., None]
Pause = Callable[[Resume], object]
Steps = Generator[Answer | Pause, Any, T]
Task = Steps[None]
Post = Callable[[Callable[[], None]], None]  # hands work from any thread to the loop's


def advance(task: Task, respond: Respond | None, value: object = None) -> None:
    """Run a task up to its next pause. Without `respond`, it has answered already."""
    try:
        step = task.send(value)
        if not callable(step):
            assert respond, "a task answered twice"
            answer, respond = respond, None
            answer(step)
            return advance(task, None)
        step(functools.partial(advance, task, respond))
    except StopIteration:
        assert not respond, "a task ended without an answer"
    except Exception as error:
        if respond:
            respond(refusal(error))
        else:
            log.exception("a request failed after its answer had gone out")


def when_done(future: Future[T], post: Post, then: Callable[[Future[T]], None]) -> None:
    """Run `then` on the loop. Leaves no cycle behind, as the server makes no full collections."""

    def finish(done: Future[T]) -> None:
        try:
            then(done)
        finally:
            if error := done.exception():
                error.__traceback__ = error.__context__ = error.__cause__ = None

    future.add_done_callback(lambda done: post(functools.partial(finish, done)))


def refusal(error: Exception) -> Refusal:
    if isinstance(error, Error):
        return Refusal(str(error))
    log.error("a request failed unexpectedly", exc_info=error)
    return Refusal(f"the server failed with {error!r}; its log has the details")
