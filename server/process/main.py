"""Start the server, run it until a signal, and leave nothing behind but a kept pool."""

import contextlib
import gc
import logging
import os
import resource
from collections.abc import Callable

from kvshm.server import l1 as l1_module
from kvshm.server.assembly import assemble, open_l2_backend
from kvshm.server.config import Config
from kvshm.server.keep.keeper import Keeper
from kvshm.server.l1 import L1, gib
from kvshm.server.net.http import HttpServer
from kvshm.server.net.loop import Loop
from kvshm.server.process.signals import Signals
from kvshm.server.runtime import ServerRuntime
from kvshm.server.status.turned_away import TurnedAway
from kvshm.shm_layout import key as key_module
from kvshm.shm_layout import segment
from kvshm.shm_layout.key import KeySegment
from kvshm.transport.copy import host_copy
from kvshm.transport.cuda.copier import copy_mode
from kvshm.transport.protocol.address import Address

log = logging.getLogger(__name__)


def run(config: Config, on_ready: Callable[[Address], None] = lambda address: None) -> None:
    """Serve until a signal has come and the sessions have drained. `on_ready` gets the address."""
    gid = config.gid
    segment.check_group(gid)
    copy_mode()  # a mistyped setting is better found now than at the first GPU worker
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each client takes several descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signals = Signals()

    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(Loop(config.address, gid)))
        # All that can refuse the start comes before the first change to a kept pool.
        http = config.http_address and stack.enter_context(HttpServer(config.http_address, loop))
        gc.disable()  # while a kept pool's entries are made
        keeper = stack.enter_context(contextlib.closing(Keeper(config))) if config.keep_l1 else None
        reclaimed = key_module.reclaim()
        if reclaimed:
            log.info("reclaimed the shared memory of %d dead servers", reclaimed)
        if keeper:
            config = keeper.config
            keeper.inspect(after_reclaim=reclaimed > 0)
        else:
            l1_module.check_room(config.pool_bytes, after_reclaim=reclaimed > 0)
        l2_backend = open_l2_backend(config)

        kept = keeper.open_pool() if keeper else None
        key = stack.enter_context(contextlib.closing(KeySegment.create(gid)))
        stack.callback(key_module.unlink_epoch, key.epoch)
        signals.last_rites = lambda: key_module.unlink_epoch(key.epoch)
        l1 = stack.enter_context(contextlib.closing(L1(key.epoch, config.pool_bytes, gid, kept)))
        service = assemble(config, key, l1, ServerRuntime(loop.post), keeper, l2_backend)
        stack.callback(service.close)
        service.plug_in(turned_away := TurnedAway())
        loop.on_other_protocol = turned_away.note
        if http:
            stack.enter_context(http.serving(key, service))
        l1.start_reserving(lambda: loop.post(service.grow))
        service.grow()

        def tick() -> bool:
            loop.post(service.tick)  # where a fault is logged, and ends nothing
            if signals.received or config.parent_pid not in (None, os.getppid()):
                service.stop()
                return bool(service.sessions.present())  # until their copies have drained
            return True

        # No full collections, which would walk every entry. The index breaks its own cycles.
        gc.freeze()
        gc.set_threshold(700, 10, 1 << 30)
        gc.enable()
        host_copy.start_helpers()
        if host_copy.FALLBACK_NOTICE:
            log.warning(host_copy.FALLBACK_NOTICE)
        log.info(
            "listening on %s with %s of L1 and chunks of %d tokens",
            loop.address.url,
            gib(config.pool_bytes),
            config.chunk_size,
        )
        on_ready(loop.address)
        loop.run(key, service.handle, tick)
    log.info("stopped")
