"""The `vllm.general_plugins` entry point. vLLM calls it in each of its processes."""

from kvshm.connector.vllm.names import LMCACHE_NAME, NAME, replaces_lmcache


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvshm.connector.vllm.compat import patches
    from kvshm.connector.vllm.weights import wraps

    for name in (NAME, LMCACHE_NAME) if replaces_lmcache() else (NAME,):
        # vLLM offers no public way to take over a name, or to register one twice.
        KVConnectorFactory._registry.pop(name, None)
        KVConnectorFactory.register_connector(name, "kvshm.connector.vllm.connector", NAME)
    patches.wrap_configuration()
    wraps.wrap_loading()
