"""The real connector, on the runtime of the simulated host that its engine belongs to."""

from kvshm.connector.vllm import connector
from kvshm.shm_layout.errors import Error


class Planted(Exception):
    """A fault that a check has put into the connector."""


class Unplanted(BaseException):
    """Any other fault. It passes the guard, which would otherwise hide it from every check."""


class KVShmConnector(connector.KVShmConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        runtime = getattr(vllm_config, "simulated_runtime", None)  # else it meets a real server
        super().__init__(vllm_config, role, kv_cache_config, runtime)

    def give_up(self, error):
        if not isinstance(error, Error | Planted):
            raise Unplanted from error
        super().give_up(error)
