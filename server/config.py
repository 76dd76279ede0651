"""The server's settings, each checked when they are put together."""

import grp
import math
from dataclasses import dataclass

from kvshm.server.cache.eviction.policies import policy_named
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.address import DEFAULT_PORT, Address
from kvshm.transport.protocol.l2_waits import GRACE_S
from kvshm.transport.protocol.messages import MAX_CHUNK_TOKENS, MAX_L2_DEADLINE_S

MIN_POOL_BYTES = 32 << 20
_NO_GID = (1 << 32) - 1
_POOL_NAME_BYTES = 200


@dataclass(frozen=True)
class Config:
    """One field for each flag of `kvshm server`. The error for a bad value names its flag."""

    l1_size_gb: float
    address: Address = Address("localhost", DEFAULT_PORT)  # noqa: RUF009 (immutable)
    chunk_size: int = 256
    watermark: float = 1.0
    shm_group: str | None = None
    http_address: Address | None = None
    l2_url: str | None = None
    l2_size_gb: float | None = None
    l2_deadline_s: float | None = None  # without one, an engine waits while L2 beats its prefill
    eviction_policy: str = "LRU"
    keep_l1: str | None = None  # the name under which the pool outlives this server
    retained_share: float = 0.5
    is_size_given: bool = True  # if not, `l1_size_gb` is a default, and a kept pool's size wins
    kept_bytes: int | None = None  # the size of the kept pool that this server has found
    parent_pid: int | None = None  # exit when this process does

    def __post_init__(self) -> None:
        # Sizes are typed to a few digits, so 0.031 stands for 32 MiB.
        if not 0.99 * MIN_POOL_BYTES <= self.l1_size_gb * (1 << 30) < math.inf:
            raise Error(f"--l1-size-gb is {self.l1_size_gb}; give at least 0.03125 (32 MiB)")
        if not 1 <= self.chunk_size <= MAX_CHUNK_TOKENS:
            raise Error(
                f"--chunk-size is {self.chunk_size}; give 1 to {MAX_CHUNK_TOKENS} tokens, "
                "a multiple of the engine's block size"
            )
        policy_named(self.eviction_policy)
        if not 0 < self.watermark <= 1:
            raise Error(
                f"--eviction-trigger-watermark is {self.watermark}; give a share above 0, up to 1.0"
            )
        if not 0 <= self.retained_share <= 1:
            raise Error(
                f"--retained-share is {self.retained_share}; give a share of L1 from 0 to 1, "
                "such as 0.5"
            )
        if self.l2_size_gb is not None and not (self.l2_url and 0 < self.l2_size_gb < math.inf):
            raise Error("--l2-size-gb needs a size above 0, and a directory in --l2")
        if not 0 < self.l2_wait_s <= MAX_L2_DEADLINE_S:
            raise Error(f"--l2-deadline-s must be above 0, and at most {MAX_L2_DEADLINE_S}")
        name = self.kept_name
        if name is not None and not (
            name.isprintable() and "/" not in name and 0 < len(name.encode()) <= _POOL_NAME_BYTES
        ):
            raise Error(
                f"--keep-l1 is {self.keep_l1!r}, which cannot be part of a file's name; give 1 to "
                f"{_POOL_NAME_BYTES} bytes of printable text without a slash, such as main"
            )

    @property
    def l2_wait_s(self) -> float:
        """How long a request waits for L2, before any time that L2 earns by its speed."""
        return GRACE_S if self.l2_deadline_s is None else self.l2_deadline_s

    @property
    def policy_name(self) -> str:
        """As the manual spells it."""
        return self.eviction_policy.strip().lower().replace("lru", "LRU")

    @property
    def kept_name(self) -> str | None:
        return None if self.keep_l1 is None else self.keep_l1.strip()

    @property
    def pool_bytes(self) -> int:
        """The size of the pool. It ends at the watermark, as the rest would never be used."""
        if self.kept_bytes and not self.is_size_given:
            return self.kept_bytes
        size_bytes = max(MIN_POOL_BYTES, self.l1_size_gb * (1 << 30)) * self.watermark
        return math.ceil(size_bytes / 4096) * 4096

    @property
    def gid(self) -> int | None:
        """The number of `--shm-group`. Raises if there is no such group."""
        if self.shm_group is None:
            return None
        name = self.shm_group.strip()
        try:
            return (
                int(name) if name.isdecimal() and int(name) < _NO_GID else grp.getgrnam(name).gr_gid
            )
        except KeyError:
            raise Error(
                f"there is no group {name!r}; give --shm-group a name or a number"
            ) from None
