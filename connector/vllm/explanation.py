"""Where a request's tokens came from, as its reply and vLLM's debug log give it."""

import contextlib
import dataclasses
import logging
from typing import Any

from kvshm.connector.vllm.settings import RequestOptions
from kvshm.shm_layout.errors import Error

log = logging.getLogger(__name__)

REPLY_KEY = "kvshm"  # in a reply's `kv_transfer_params`, which other connectors share


@dataclasses.dataclass(frozen=True)
class Explanation:
    """docs/monitoring.md describes each field. A count is None where it is unknown or withheld."""

    own_tokens: int | None = None
    loaded_tokens: int = 0
    l2_tokens: int = 0
    computed_tokens: int | None = None
    reason: str | None = None

    def write_to_log(self, request: Any) -> None:
        if is_logged():
            fields = ", ".join(f"{name} {value}" for name, value in vars(self).items())
            log.debug("kvshm: request %r: %s", request.request_id, fields)

    def reply_params(self, request: Any) -> dict[str, Any]:
        return {REPLY_KEY: dataclasses.asdict(self)} if is_asked_for(request) else {}


def is_logged() -> bool:
    return log.isEnabledFor(logging.DEBUG)


def is_asked_for(request: Any) -> bool:
    """It reads this option alone, so that a request can learn that another of them is bad."""
    params = request.kv_transfer_params
    if isinstance(params, dict):
        own = {key: value for key, value in params.items() if "explain" in str(key).lower()}
        with contextlib.suppress(Error):
            return bool(own) and RequestOptions.parse(own).explain
    return False
