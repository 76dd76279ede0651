"""A request's handler is a generator, so that it reads from top to bottom even where it waits.

A running handler is a *task*. It yields two kinds of thing:

- its answer, exactly once. It may go on afterwards, as to count what it did;
- a `Pause`, which is a function that is given a `Resume`. The pause sees to it that the resume is
  called later, on the loop's thread, and the `yield` then returns what the resume was given.
  So `yield waiting.append` waits until someone calls what it put in that list, and `yield post`
  waits for the loop's next turn.

If a task raises before it has answered, the error becomes its answer.
"""

import functools
import logging
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import Answer, Refusal

log = logging.getLogger(__name__)

STEP_ENTRIES = 512  # how many entries long work deals with in one turn of the loop

T = TypeVar("T")
Respond = Callable[[Answer], None]
Resume = Callable[..., None]
Pause = Callable[[Resume], object]
Steps = Generator[Answer | Pause, Any, T]  # a part of a task, for `yield from`, that returns a T
Task = Steps[None]
Post = Callable[[Callable[[], None]], None]  # hands work from any thread to the loop's


def advance(task: Task, respond: Respond | None, value: object = None) -> None:
    """Run a task up to its next pause. Without `respond`, it has answered already."""
    try:
        step = task.send(value)
        while not callable(step):
            assert respond, "a task answered twice"
            send_answer, respond = respond, None
            send_answer(step)
            step = next(task)
        step(functools.partial(advance, task, respond))
    except StopIteration:
        assert not respond, "a task ended without an answer"
    except Exception as error:
        if respond:
            respond(refusal(error))
        else:
            log.exception("a request failed after its answer had gone out")


def in_steps(work: Generator[None, None, T], post: Post) -> Steps[T]:
    """Run work that yields after each entry, and let other requests in after every so many."""
    while True:
        try:
            for _ in range(STEP_ENTRIES):
                next(work)
        except StopIteration as end:
            result: T = end.value
            return result
        yield post


def when_done(future: Future[T], post: Post, then: Callable[[Future[T]], None]) -> None:
    """Once another thread has finished `future`, run `then` with it on the loop's thread."""

    def finish(done: Future[T]) -> None:
        try:
            then(done)
        finally:
            if error := done.exception():
                drop_frames(error)

    future.add_done_callback(lambda done: post(functools.partial(finish, done)))


def drop_frames(error: BaseException) -> None:
    """Break the cycle from a future's error, through its frames, back to that future.

    The server makes no full collections, so a cycle that has grown old would stay for ever.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None


def refusal(error: Exception) -> Refusal:
    """The answer to a request that raised. An unexpected error is logged as well."""
    if isinstance(error, Error):
        return Refusal(str(error))
    log.error("a request failed unexpectedly", exc_info=error)
    return Refusal(f"the server failed with {error!r}; its log has the details")
