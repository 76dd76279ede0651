"""What of a model can be cached, and how its cache groups become a namespace."""

import math
from dataclasses import dataclass
from typing import Any

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.keys.encoding import Record, digest
from kvshm.connector.vllm.keys.field_table import NO_CAUSAL_KV
from kvshm.connector.vllm.keys.identity import as_settings, identify
from kvshm.connector.vllm.model import drafts, untested
from kvshm.connector.vllm.model.features import check_features
from kvshm.connector.vllm.step_messages import ShardShape
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import Group, Namespace

_RINGS = "CircularBuffer", "KpoolTail"
_FAR_TOKENS = 1 << 30
_WORKERS = "KV layout, attention backend or processor"


@dataclass(frozen=True)
class CacheGroup:
    """Layers that vLLM caches alike, and how much of their past a hit needs."""

    block_tokens: int
    reach_tokens: int | None  # how far back a hit needs this group; None is to the start
    recurrent: bool = False

    def key_record(self) -> Record:
        """The group as it enters keys. Stored objects depend on these strings."""
        fields: dict[str, object] = {
            "block_tokens": self.block_tokens,
            "reach_tokens": self.reach_tokens,
            "recurrent": self.recurrent,
        }
        return Record("CacheGroup", fields)


class Model:
    """What kvshm knows of an engine's model: its cache groups, its ranks and its identity.

    The constructor raises `Error`, with the reason, for a model that must run uncached.
    """

    def __init__(
        self,
        config: manifest.Config,
        kv_cache_config: manifest.KVCacheConfig,
        kv_cache_manager: manifest.KVCacheManager,
        weights: str = "files",
    ) -> None:
        check_features(config)
        vllm_groups = kv_cache_config.kv_cache_groups
        specs = [probes.layer_specs(group) for group in vllm_groups]
        if not specs or any(getattr(s, "non_causal", False) for g in specs for s in g.values()):
            raise Error(NO_CAUSAL_KV)
        self.lookahead_tokens = drafts.lookahead_tokens(config)
        managers = kv_cache_manager.coordinator.single_type_managers
        untested.check_groups(managers)
        self.group_numbers = probes.restored_groups(kv_cache_config)  # vLLM's, for each of `groups`
        self.groups = [_classify(managers[number]) for number in self.group_numbers]
        for number, (group, manager) in enumerate(zip(vllm_groups, managers, strict=True)):
            if number not in self.group_numbers:
                _check_needs_no_load(group, manager)
        if not self.groups:
            raise Error("vLLM lets a connector restore none of its cache groups")
        self.recurrent = any(group.recurrent for group in self.groups)
        self._draft_state_blocks = 0  # that a request holds beside its state, one for each draft
        for own, number in zip(self.groups, self.group_numbers, strict=True):
            if own.recurrent and config.speculative_config:
                drafts.check_with_recurrent_state(config, managers[number])
                self._draft_state_blocks += managers[number].num_speculative_blocks
        if self.recurrent and not kv_cache_config.has_mamba_layers:
            # It then ends no step at a block's edge, yet hands off states as if it had.
            raise Error("vLLM's scheduler overlooks recurrent state that the first stage lacks")
        self.block_tokens = math.lcm(*(manager.block_size for manager in managers))
        self.hash_tokens: int = kv_cache_manager.block_pool.hash_block_size
        self.ranks: int = config.parallel_config.world_size
        self.longest_request_blocks = sum(
            probes.longest_request_blocks(config, group) for group in vllm_groups
        )
        # vLLM recomputes the last token of a full hit, which needs one more token of the past.
        self.allows_full_hit = len(self.groups) == len(managers) and all(
            group.reach_tokens is None for group in self.groups
        )
        self._identities = identify(config, weights)
        self.why_private = self._identities.why_private
        self.is_known_by_content = not self._identities.by_files
        records = [group.key_record() for group in self.groups]
        self._shape = records, self.hash_tokens, specs, *drafts.plugin_name(config)
        self._blocks = {"block_size": self.block_tokens, "cache groups": (self.hash_tokens, specs)}

    def settings(self, shards: list[ShardShape] | None, content: bytes) -> dict[str, str]:
        """What two engines must have in common to share. A value is empty until it is known."""
        if not (facts := self._identities.given(content).facts):
            return {}
        workers = [(shard.signature, shard.block_bytes, shard.replicas) for shard in shards or ()]
        settings = as_settings({_WORKERS: workers} | facts | self._blocks)
        if content or self.is_known_by_content:
            settings["weights"] = f"content-{content.hex()[:8]}" if content else ""
        return settings if shards else settings | {_WORKERS: ""}

    def check_shards(self, shards: dict[int, ShardShape]) -> list[ShardShape]:
        """Return the shards in the order of their ranks, or raise if they do not fit together."""
        if len(shards) != self.ranks:
            raise Error(f"only {len(shards)} of its {self.ranks} ranks report to this scheduler")
        if any(shard.group_numbers != self.group_numbers for shard in shards.values()):
            raise Error("its pipeline stages disagree about which cache groups can be restored")
        return [shards[rank] for rank in sorted(shards)]

    def namespace(
        self, shards: list[ShardShape], default_chunk_tokens: int, content: bytes
    ) -> Namespace:
        """The engine's namespace, whose chunks are the server's, rounded up to whole blocks.

        `content` is the digest of its weights, or empty if they are known by their files.
        """
        # Recurrent state exists only at the edges of blocks.
        chunk_blocks = 1 if self.recurrent else math.ceil(default_chunk_tokens / self.block_tokens)
        chunk_tokens = chunk_blocks * self.block_tokens
        groups, replicas = [], math.gcd(*(shard.replicas for shard in shards))
        for number, group in enumerate(self.groups):
            reach = group.reach_tokens
            kept_tokens = min(chunk_tokens, reach or chunk_tokens)
            groups.append(
                Group(
                    entry_blocks=math.ceil(kept_tokens / group.block_tokens),
                    window_chunks=math.ceil((reach or 0) / chunk_tokens),
                    block_bytes=tuple(shard.block_bytes[number] for shard in shards),
                    replicas=replicas,
                )
            )
        model = digest(self._identities.given(content).digest, *self._shape)
        identity = digest("vllm", model, [shard.signature for shard in shards])
        return Namespace(identity, chunk_tokens, tuple(groups))

    def hit_blocks(self, tokens: int) -> int:
        """How many blocks a load of so many tokens holds."""
        return self._draft_state_blocks + sum(
            math.ceil(min(tokens, group.reach_tokens or tokens) / group.block_tokens)
            for group in self.groups
        )

    def new_blocks(self, start_token: int, end_token: int) -> int:
        """How many blocks a request allocates as it grows from one length to another."""
        sizes = (group.block_tokens for group in self.groups)
        return sum(
            len(range(math.ceil(start_token / size) * size, end_token, size)) for size in sizes
        )


def _check_needs_no_load(group: Any, manager: manifest.GroupManager) -> None:
    """A group that kvshm cannot load must be one that vLLM fills itself after a hit.

    A ring is empty at a block's edge, and vLLM computes a replayed window again.
    """
    kind = type(manager).__name__.removesuffix("Manager")
    if kind not in _RINGS and not probes.replays_after_a_hit(group):
        raise Error(f"kvshm does not know what a hit leaves in a {kind} group that it cannot load")


def _classify(manager: manifest.GroupManager) -> CacheGroup:
    # By exact class: a subclass changes what a block means.
    kind = type(manager).__name__
    if kind == "FullAttentionManager":
        return CacheGroup(manager.block_size, None)
    if kind == "SlidingWindowManager" or probes.backs_only_a_tail(manager):
        reach_tokens = _FAR_TOKENS - manager.get_num_skipped_tokens(_FAR_TOKENS)
        return CacheGroup(manager.block_size, max(1, reach_tokens))
    if kind != "MambaManager":
        raise Error(f"kvshm does not know where a {kind.removesuffix('Manager')} group can resume")
    if not probes.keeps_boundary_states(manager):
        raise Error(
            "vLLM keeps no recurrent state at block edges; pass --enable-prefix-caching "
            "(and on vLLM 0.32, --mamba-cache-mode align)"
        )
    return CacheGroup(manager.block_size, 1, recurrent=True)
