"""The manifest holds on this release, and a release that renames any of it is served uncached."""

import contextlib
import enum
import inspect
import os
import pkgutil
import random
import sys
import types
from unittest import mock

import pytest

from tests.simulation.configs import RELEASE  # isort: skip (it sets vLLM's environment)

import vllm

from kvshm.connector.vllm import connector
from kvshm.connector.vllm.compat import declaring, manifest
from tests.simulation.connector import KVShmConnector
from tests.simulation.host import Host
from tests.simulation.serving import CHUNK, PROMPT, run, start

_NAMES = [
    (declaration.path, name)
    for declaration in declaring.DECLARATIONS
    for name, since in declaration.members.items()
    if since <= RELEASE
]
_IS_A_LONG_RUN = int(os.environ.get("KVSHM_TEST_SEEDS", "0,250").split(",")[1]) >= 1000


def test_this_release_has_all_that_is_declared():
    assert not manifest.missing(vllm.__version__)


def with_name_changed(owner, name):
    """A copy of a class or module in which one name is another: defined, annotated or assigned."""

    def change(text):
        return f"{name}_renamed" if text == name else text

    def copy(member):
        if not inspect.isfunction(member):
            return None
        code = inspect.unwrap(member).__code__
        code = code.replace(co_names=tuple(map(change, code.co_names)))
        return types.FunctionType(
            code, {}, closure=tuple(types.CellType() for _ in code.co_freevars)
        )

    if not isinstance(owner, type):
        return types.SimpleNamespace(**{change(key): None for key in vars(owner)})
    copied = object
    for kind in reversed(owner.__mro__[:-1]):
        own = {key: x for key, x in vars(kind).items() if key[:2] != "__" or inspect.isfunction(x)}
        members = {
            change(key).strip("_") if key[:2] == "__" else change(key): copy(x)
            for key, x in own.items()
        }
        members["__annotations__"] = dict.fromkeys(map(change, inspect.get_annotations(kind)))
        copied = type(kind.__name__, (copied,), members)
    return copied


@contextlib.contextmanager
def renamed(path, name):
    """vLLM goes on using the name, as it would use the new one. Only kvshm cannot find it."""
    resolve, owner = pkgutil.resolve_name, pkgutil.resolve_name(path)
    changed = with_name_changed(owner, name)

    def hide(instance, asked):
        if asked == name and sys._getframe(1).f_globals["__name__"].startswith("kvshm."):
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
        return object.__getattribute__(instance, asked)

    with contextlib.ExitStack() as stack:
        stack.callback(manifest.check.cache_clear)
        manifest.check.cache_clear()
        patch = mock.patch.object
        stack.enter_context(
            patch(pkgutil, "resolve_name", lambda x: changed if x == path else resolve(x))
        )
        if isinstance(owner, type) and not issubclass(owner, enum.Enum):
            stack.enter_context(patch(owner, "__getattribute__", hide))
        stack.enter_context(patch(KVShmConnector, "give_up", connector.KVShmConnector.give_up))
        yield


@pytest.mark.parametrize(("path", "name"), _NAMES if _IS_A_LONG_RUN else _NAMES[::8])
def test_with_one_name_changed_the_engine_serves_uncached_and_says_which(lines, path, name):
    with Host(random.Random(0), CHUNK).installed() as host, renamed(path, name):
        assert manifest.missing(vllm.__version__) == [f"{path}.{name}"]
        engine = start(host)
        requests = [engine.add(str(number), PROMPT, 3) for number in range(2)]
        run(engine)
        engine.check_idle()
        assert engine.core.reset_prefix_cache()
    assert [request.num_output_tokens for request in requests] == [3, 3]
    assert not host.cache.index.entries
    assert any("runs uncached" in line and name in line for line in lines()), lines()
