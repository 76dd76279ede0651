"""The wrap by which kvshm has a say in each of vLLM's allocations.

vLLM's own hook lets a connector set a request aside, and then those behind it go first. Only an
allocation that fails makes vLLM stop at a request, with its queue in order.
"""

from collections.abc import Callable
from typing import Any

from kvshm.connector.vllm.compat import manifest

_OTHER_TOKENS = "num_new_computed_tokens", "num_external_computed_tokens", "num_lookahead_tokens"


def wrap(
    manager: Any, reserved_blocks: Callable[[Any, int], int | None], as_requests_grow: bool
) -> None:
    """Ask `reserved_blocks` before a request gets its first blocks, and perhaps its later ones.

    It is given the request and the tokens up to which that would then have blocks. It answers how
    many more blocks must stay free afterwards, or None to fail the allocation.
    """
    allocate = manager.allocate_slots

    def allocate_slots(
        request: manifest.Request, new_tokens: int, *arguments: Any, **options: Any
    ) -> Any:
        if as_requests_grow or not request.num_computed_tokens:
            tokens = request.num_computed_tokens + new_tokens
            tokens += sum(options.get(name, 0) for name in _OTHER_TOKENS)
            blocks = reserved_blocks(request, tokens)
            if blocks is None:
                return None
            options["reserved_blocks"] = options.get("reserved_blocks", 0) + blocks
        return allocate(request, new_tokens, *arguments, **options)

    manager.allocate_slots = allocate_slots  # on this engine's manager alone
