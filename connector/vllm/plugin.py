"""The `vllm.general_plugins` entry point. vLLM calls it in each of its processes."""

import importlib.util
import os

from kvshm.connector.parsing import parse_flag

NAME = "KVShmConnector"
LMCACHE_NAME = "LMCacheMPConnector"
REPLACE_VARIABLE = "KVSHM_REPLACE_LMCACHE"


def replaces_lmcache() -> bool:
    if value := os.environ.get(REPLACE_VARIABLE, "").strip():
        return parse_flag(value, REPLACE_VARIABLE)
    return importlib.util.find_spec("lmcache") is None


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvshm.connector.vllm.compat import patches

    for name in (NAME, LMCACHE_NAME) if replaces_lmcache() else (NAME,):
        # vLLM offers no public way to take over a name, or to register one twice.
        KVConnectorFactory._registry.pop(name, None)
        KVConnectorFactory.register_connector(name, "kvshm.connector.vllm.connector", NAME)
    patches.wrap_configuration()
