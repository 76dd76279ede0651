"""The names by which an engine selects kvshm. Importing this does not import vLLM."""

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
