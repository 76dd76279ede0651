"""The shape of a model's KV cache, which sets the size and number of the pieces in a copy."""

from dataclasses import asdict, dataclass

from kvshm.shm_layout.errors import Error

ITEM_BYTES = (1, 2, 4)


@dataclass(frozen=True)
class Geometry:
    """A model's layers and heads, and the size of its blocks."""

    layers: int
    kv_heads: int
    head_dim: int
    item_bytes: int = 2
    block_size: int = 16

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < 1:
                raise Error(f"--{name.replace('_', '-')} is {value}; give 1 or more")
        if self.item_bytes not in ITEM_BYTES:
            raise Error(f"--item-bytes is {self.item_bytes}; give 1, 2 or 4, as for 8 to 32 bits")
        if self.piece_bytes % 8:
            raise Error(
                f"a block of one layer is {self.piece_bytes} bytes, and the check needs a multiple "
                "of 8; give a --head-dim that 4 divides"
            )

    @property
    def piece_bytes(self) -> int:
        """One block of one layer, keys and values together."""
        return self.kv_heads * self.block_size * 2 * self.head_dim * self.item_bytes

    @property
    def token_bytes(self) -> int:
        return self.layers * self.piece_bytes // self.block_size


LLAMA_8B = Geometry(32, 8, 128)
PRESETS = {
    "llama-3.1-8b": LLAMA_8B,
    "llama-3.1-70b": Geometry(80, 8, 128),
    "llama-3.2-1b": Geometry(16, 8, 64),
    "qwen2.5-7b": Geometry(28, 4, 128),
    "smollm2-135m": Geometry(30, 3, 64),
}


def preset(name: str) -> Geometry:
    try:
        return PRESETS[name.strip().lower()]
    except KeyError:
        raise Error(
            f"there is no preset {name!r}; choose one of {', '.join(PRESETS)}, "
            "or give --layers, --kv-heads and --head-dim"
        ) from None
