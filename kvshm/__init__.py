"""A shared-memory KV cache for the vLLM engines of one host.

The names in `__all__` and `__version__` are the public API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from kvshm.shm_layout.errors import Error

if TYPE_CHECKING:
    from kvshm._serve import Server, serve
    from kvshm.connector.library import Client, connect

    __version__: str

__all__ = ["Client", "Error", "Server", "connect", "serve"]

_HOMES = {
    "Client": "kvshm.connector.library",
    "connect": "kvshm.connector.library",
    "Server": "kvshm._serve",
    "serve": "kvshm._serve",
}

if not TYPE_CHECKING:
    # On first use, since every vLLM process imports this package for its plugin.
    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("kvshm.transport.protocol.messages").RELEASE
        if name not in _HOMES:
            raise AttributeError(f"module 'kvshm' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
