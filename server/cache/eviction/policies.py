"""The policies that `--eviction-policy` can name."""

from collections.abc import Callable

from kvshm.server.cache.eviction.adaptive import Adaptive
from kvshm.server.cache.eviction.lru import Lru
from kvshm.server.cache.index import Index, Policy
from kvshm.shm_layout.errors import Error


def policy_named(name: str) -> Callable[[Index], Policy]:
    match name.strip().lower():
        case "lru":
            return lambda index: Lru()
        case "adaptive":
            return Adaptive
    raise Error(
        f"kvshm has no {name!r} eviction; use --eviction-policy LRU, "
        "or adaptive, which learns which prompts return"
    )
