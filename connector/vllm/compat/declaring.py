"""How manifest.py ties a Protocol to a class or module of vLLM's, and how that is checked.

A class has a name if it defines it, annotates it, or assigns it in one of its methods. So the check
needs no instance, and runs before any of vLLM's objects has been touched.
"""

import dis
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_STORE_ATTR = dis.opmap["STORE_ATTR"]


class Since(NamedTuple):
    """In `Annotated`, it marks a name that a release before 0.`minor` may lack."""

    minor: int


class Declaration(NamedTuple):
    path: str  # of a module, or `module:Class`
    members: dict[str, int]  # by name: the first minor release that must have it

    def missing(self, minor: int) -> list[str]:
        wanted = [name for name, since in self.members.items() if since <= minor]
        try:
            lacking = _lacking(pkgutil.resolve_name(self.path), set(wanted)) if wanted else set()
        except (ImportError, AttributeError):
            return [self.path]
        return [f"{self.path}.{name}" for name in wanted if name in lacking]


DECLARATIONS: list[Declaration] = []


def declares(path: str, since: int = 0) -> Callable[[type[T]], type[T]]:
    """Say that what lies at `path` within vLLM has all the members of this Protocol."""

    def note(protocol: type[T]) -> type[T]:
        members = {name: max(since, own) for name, own in _members(protocol)}
        DECLARATIONS.append(Declaration(f"vllm.{path}", members))
        return protocol

    return note


def _members(protocol: type) -> Iterator[tuple[str, int]]:
    for name, kind in inspect.get_annotations(protocol).items():
        (since,) = getattr(kind, "__metadata__", [Since(0)])
        yield name, since.minor
    for name, found in vars(protocol).items():
        if inspect.isfunction(found) and not name.startswith("_"):
            yield name, 0


def _lacking(owner: object, names: set[str]) -> set[str]:
    if not isinstance(owner, type):
        return {name for name in names if not hasattr(owner, name)}
    for kind in owner.__mro__:
        names = names - vars(kind).keys() - inspect.get_annotations(kind).keys()
    for kind in owner.__mro__:
        for method in filter(inspect.isfunction, vars(kind).values()):
            code = inspect.unwrap(method).__code__
            if names.intersection(code.co_names):  # reading the instructions takes far longer
                steps = dis.get_instructions(code)
                names -= {step.argval for step in steps if step.opcode == _STORE_ATTR}
    return names
