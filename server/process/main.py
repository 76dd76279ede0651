"""Start the server, run it until a signal, and leave nothing behind but a kept pool."""

import contextlib
import gc
import logging
import os
import resource
from collections.abc import Callable
from typing import TYPE_CHECKING

from kvshm.server import l1 as l1_module
from kvshm.server.config import Config
from kvshm.server.keep.keeper import Keeper
from kvshm.server.l1 import L1, gib
from kvshm.server.net.http import HttpServer
from kvshm.server.net.loop import Loop
from kvshm.server.process.signals import Signals
from kvshm.server.runtime import Runtime
from kvshm.server.service import Service
from kvshm.shm_layout import key as key_module
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import KeySegment
from kvshm.transport.copy import host_copy
from kvshm.transport.cuda.copier import copy_mode
from kvshm.transport.protocol.address import Address

if TYPE_CHECKING:
    from kvshm.server.l2.tier import Tier

log = logging.getLogger(__name__)


def run(config: Config, on_ready: Callable[[Address], None] = lambda address: None) -> None:
    gid = config.gid
    copy_mode()  # a mistyped setting is better found now than at the first GPU worker
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each client takes several descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signals = Signals()

    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(Loop(config.address, gid)))
        gc.disable()  # while a kept pool's entries are made
        keeper = stack.enter_context(contextlib.closing(Keeper(config))) if config.keep_l1 else None
        if reclaimed := key_module.reclaim():
            log.info("reclaimed the shared memory of %d dead servers", reclaimed)
        kept = keeper.open_pool(after_reclaim=reclaimed > 0) if keeper else None
        if not kept:
            l1_module.check_room(config.pool_bytes, after_reclaim=reclaimed > 0)
        key = stack.enter_context(contextlib.closing(KeySegment.create(gid)))
        stack.callback(key_module.unlink_epoch, key.epoch)
        signals.last_rites = lambda: key_module.unlink_epoch(key.epoch)
        l1 = stack.enter_context(contextlib.closing(L1(key.epoch, config.pool_bytes, gid, kept)))
        service = Service(config, key, l1, Runtime(loop.post))
        if keeper:
            keeper.adopt(key, service)
        if config.l2_url is not None:
            service.l2 = _open_l2(config, service, l1, loop)
            stack.callback(service.l2.close)
        stack.callback(service.stop)  # should the loop itself fail, no thread is left waiting
        if config.http_address:
            stack.enter_context(
                contextlib.closing(HttpServer(config.http_address, key, loop, service))
            )
        l1.start_reserving(lambda: loop.post(service.grow))
        service.grow()

        def tick() -> bool:
            loop.post(service.tick)  # where a fault is logged, and ends nothing
            if keeper:
                loop.post(keeper.tick)
            if signals.received or config.parent_pid not in (None, os.getppid()):
                service.stop()
                return bool(service.sessions.present())  # until their copies have drained
            return True

        # The index unlinks its own cycles, and a full collection would walk every entry.
        gc.freeze()
        gc.set_threshold(700, 10, 1 << 30)
        gc.enable()
        host_copy.start_helpers()
        if host_copy.FALLBACK_NOTICE:
            log.warning(host_copy.FALLBACK_NOTICE)
        log.info(
            "listening on %s with %s of L1 and chunks of %d tokens",
            *(loop.address.url, gib(config.pool_bytes), config.chunk_size),
        )
        on_ready(loop.address)
        loop.run(key, service.handle, service.glance, tick)
    log.info("stopped")


def _open_l2(config: Config, service: Service, l1: L1, loop: Loop) -> "Tier":
    try:
        from kvshm.server.l2.tier import Tier
    except ModuleNotFoundError as error:
        raise Error(
            f"--l2 needs the package {error.name}; install kvshm with its extra, kvshm[l2]"
        ) from None
    return Tier(config, service.cache, l1, loop.post)
