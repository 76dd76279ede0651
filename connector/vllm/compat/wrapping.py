"""How kvshm wraps a method of vLLM's, and how a wrap finds kvshm in an engine."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kvshm.connector.vllm import names


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method once, however often it is asked. `wrapper` takes the original first."""
    found = inspect.getattr_static(owner, name)
    original = found.__func__ if isinstance(found, classmethod) else found
    earlier = getattr(original, "kvshm_wrappers", ())
    if wrapper in earlier:
        return

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    wrapped.kvshm_wrappers = *earlier, wrapper  # type: ignore[attr-defined]
    setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)


def is_ours(connector: Any) -> bool:
    return getattr(connector, "is_kvshm", False)


def ours_in(connector: Any) -> list[Any]:
    """kvshm's connectors, alone or within a MultiConnector."""
    if is_ours(connector):
        return [connector]
    return [ours for member in getattr(connector, "_connectors", ()) for ours in ours_in(member)]


def ours_in_worker() -> list[Any]:
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    return ours_in(get_kv_transfer_group()) if has_kv_transfer_group() else []


def our_configs(kv_transfer_config: Any) -> list[Mapping[str, Any]]:
    """The extra configuration of each of kvshm's connectors, alone or within a MultiConnector."""
    if not kv_transfer_config:
        return []
    is_member = isinstance(kv_transfer_config, Mapping)
    transfer = kv_transfer_config if is_member else vars(kv_transfer_config)
    name, extra = transfer.get("kv_connector"), transfer.get("kv_connector_extra_config") or {}
    if name == "MultiConnector":
        return [ours for member in extra.get("connectors", ()) for ours in our_configs(member)]
    if name == names.LMCACHE_NAME:  # vLLM tries a module's path before any registered name
        is_replaced = not transfer.get("kv_connector_module_path") and names.replaces_lmcache()
        return [extra] if is_replaced else []
    return [extra] if name == names.NAME else []
