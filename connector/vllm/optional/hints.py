"""vLLM's `kv_hints`: a router's wish to retain a prompt under a name, release one, or keep none."""

from typing import Annotated, Any, NamedTuple

import msgspec

from kvshm.connector.vllm.compat import manifest
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import MAX_RETAIN_S

_DEFAULT_S = 300.0  # as vLLM's own offloader has it
_MAX_ACTIONS = 16
_RETAIN, _RELEASE, _INVALIDATE = "cpu.retain", "cpu.release", "cpu.invalidate"


class _Action(msgspec.Struct):
    action_type: str
    action_version: str
    payload: dict[str, Any]


class _Envelope(msgspec.Struct):
    protocol_version: str
    actions: Annotated[list[_Action], msgspec.Meta(max_length=_MAX_ACTIONS)]


class _Payload(msgspec.Struct):
    lease_id: Annotated[str, msgspec.Meta(min_length=1, max_length=256)] | None = None
    ttl_s: Annotated[float, msgspec.Meta(gt=0)] | None = None
    scope: str | None = None


class Wishes(NamedTuple):
    retentions: list[tuple[str, float]]  # the name and the seconds of each; a release has 0
    skips_save: bool = False


def parse(request: manifest.Request) -> Wishes:
    # vLLM's HTTP servers have no field for them, so they may come among the transfer's options.
    hints = getattr(request, "kv_hints", None) or (request.kv_transfer_params or {}).get("kv_hints")
    retentions, skips_save = [], False
    for kind, payload in _actions(hints) if hints else ():
        name = payload.lease_id
        if kind != _INVALIDATE:
            name = name or getattr(request, "session_id", None)
        if kind == _INVALIDATE and payload.scope == "request" and not name:
            skips_save = True
        elif not name:
            raise Error(f"its hint {kind} names no lease; give it a lease_id")
        elif kind == _RETAIN:
            retentions.append((name, min(payload.ttl_s or _DEFAULT_S, MAX_RETAIN_S)))
        else:
            retentions.append((name, 0))
    return Wishes(retentions, skips_save)


def _actions(hints: object) -> list[tuple[str, _Payload]]:
    try:
        envelope = msgspec.convert(hints, _Envelope, from_attributes=True)
        return [
            (action.action_type, msgspec.convert(action.payload, _Payload))
            for action in envelope.actions
            if action.action_type in (_RETAIN, _RELEASE, _INVALIDATE)
            and action.action_version.partition(".")[0] == "1"
            and envelope.protocol_version == "0.1"
        ]
    except msgspec.ValidationError as error:
        raise Error(f"its kv_hints are malformed ({str(error)[:200]!r}); correct them") from None
