"""The routes that KV can take between a client's tensors and L1, fastest first.

To add one, write a module with its `open_client`, and its `open_server` if the server copies. Then
add its record here, and its name to `Route` in `protocol/messages.py`.
"""

from kvshm.transport.protocol.leasing import CopyingSide
from kvshm.transport.routes import cuda_ipc, mapped, ring
from kvshm.transport.routes.route import Route

ROUTES: dict[str, Route] = {
    route.name: route
    for route in (
        Route(
            "cuda_ipc",
            CopyingSide.SERVER,
            cuda_ipc.open_client,
            cuda_ipc.open_server,
            needs_gpu=True,
        ),
        Route("mapped", CopyingSide.CLIENT, mapped.open_client),
        Route("ring", CopyingSide.BOTH, ring.open_client, ring.open_server, may_map_l1=False),
    )
}
