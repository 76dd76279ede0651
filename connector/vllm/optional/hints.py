"""vLLM's `kv_hints`: a router's wish to retain a prompt under a name, or to release one."""

from typing import Annotated, Any

import msgspec

from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import MAX_RETAIN_S

_DEFAULT_S = 300.0  # as vLLM's own offloader has it
_MAX_ACTIONS = 16


class _Action(msgspec.Struct):
    action_type: str
    action_version: str
    payload: dict[str, Any]


class _Envelope(msgspec.Struct):
    protocol_version: str
    actions: Annotated[list[_Action], msgspec.Meta(max_length=_MAX_ACTIONS)]


class _Lease(msgspec.Struct):
    lease_id: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    ttl_s: Annotated[float, msgspec.Meta(gt=0)] | None = None


def parse(request: Any) -> list[tuple[str, float]]:
    """The name and the seconds of each retention that a request asks for. A release has 0."""
    # vLLM's HTTP servers have no field for them, so they may come among the transfer's options.
    hints = getattr(request, "kv_hints", None) or (request.kv_transfer_params or {}).get("kv_hints")
    if not hints:
        return []
    try:
        envelope = msgspec.convert(hints, _Envelope, from_attributes=True)
        leases = [
            (action.action_type, msgspec.convert(action.payload, _Lease))
            for action in envelope.actions
            if action.action_type in ("cpu.retain", "cpu.release")
            and action.action_version.partition(".")[0] == "1"
            and envelope.protocol_version == "0.1"
        ]
    except msgspec.ValidationError as error:
        raise Error(f"its kv_hints are malformed ({str(error)[:200]!r}); correct them") from None
    return [
        (lease.lease_id, min(lease.ttl_s or _DEFAULT_S, MAX_RETAIN_S) * (kind == "cpu.retain"))
        for kind, lease in leases
    ]
