"""A model for a seed: its layers, its drafter, and how they are spread over ranks."""

from dataclasses import dataclass, replace

from tests.simulation.configs import PROJECTING, RELEASE, Layer

_PAGE_BYTES = 64
_FAMILIES = [("full",), ("full",), ("sliding",), ("mla",), ("mla",)]
if RELEASE >= 30:
    _FAMILIES += [("full", "sliding"), ("full", "sliding", "sliding"), ("ring", "full")]
    _FAMILIES += [("recurrent",), ("recurrent", "full"), ("recurrent", "full", "sliding")]
METHODS = ["ngram", "draft_model", *["eagle", "mtp"] * (RELEASE >= 34)]
METHODS += PROJECTING * (RELEASE >= 35)
# With three modules and blocks this small, vLLM alone can cut a step down to nothing, for ever.
RECURRENT_METHODS = ["ngram", "one-module mtp", "dflash"] * (RELEASE >= 35)


@dataclass
class Model:
    kinds: tuple
    layers: list
    ranks: dict  # options of `make_config`
    speculation: str | None
    layers_by_rank: list

    @property
    def is_recurrent(self):
        return "recurrent" in self.kinds

    @property
    def has_only_full_attention(self):
        return not {"recurrent", "sliding"} & {layer.kind for layer in self.layers}

    @property
    def has_draft_window(self):
        return self.speculation in PROJECTING and self.layers[-1].kind == "sliding"

    @property
    def is_plain(self):
        return self.ranks.get("decode_context_ranks", 1) == 1

    @property
    def drafts_in_a_pipeline(self):
        """Without async scheduling the simulated runner then gets drafts out of turn."""
        return bool(self.speculation and "pipeline_ranks" in self.ranks)

    @property
    def short_steps(self):
        return [11, 16] if self.is_plain else []

    @property
    def least_spare_blocks(self):
        """With fewer vLLM alone can preempt for ever, as it keeps a state for each step."""
        stages = self.ranks.get("pipeline_ranks", 0)
        drafts = (7 if self.is_recurrent else 3) * bool(self.speculation)
        return stages * self.kinds.count("recurrent") + 1 + drafts

    @property
    def traits(self):
        ranks = [f"{count} {name.replace('_', ' ')}" for name, count in self.ranks.items()]
        return [
            *sorted(set(self.kinds)),
            *ranks,
            *[f"mla over {' and '.join(ranks)}"] * (self.kinds == ("mla",)),
            *["differing blocks"] * (len({layer.block_tokens for layer in self.layers}) > 1),
            *(["speculation", self.speculation] if self.speculation else []),
            *[f"recurrent and {self.speculation}"] * bool(self.is_recurrent and self.speculation),
            *["checkpoints"] * any(layer.has_checkpoints for layer in self.layers),
            *["a drafter's window"] * self.has_draft_window,
        ]


def draw_model(rng):
    kinds = rng.choice(_FAMILIES)
    has_state = bool({"recurrent", "ring"} & set(kinds))
    block_tokens = rng.choice([4, 8])
    differ = len(kinds) > 1 and not has_state and rng.random() < 0.4
    layers = [_layer(rng, kind, rng.choice([4, 8]) if differ else block_tokens) for kind in kinds]
    ranks = _draw_ranks(rng, kinds)
    stages = ranks.get("pipeline_ranks", 1)
    if stages > 1:
        layers *= -(-(stages + 1) // len(layers))
    methods = [] if has_state else METHODS
    if "recurrent" in kinds and stages == 1:
        methods = RECURRENT_METHODS
    speculation = rng.choice(methods) if methods and rng.random() < 0.55 else None
    if stages > 1 and speculation == "ngram":
        speculation = None
    if kinds == ("sliding",) and speculation in ("eagle", "mtp"):
        speculation = None  # vLLM's own prefix cache then reads past the end of the hashes
    if speculation not in (None, "ngram"):
        layers.append(_draft_layer(rng, layers[0], speculation, ranks))
    named = [(f"layers.{number}", layer) for number, layer in enumerate(layers)]
    cuts = [0, *sorted(rng.sample(range(1, len(layers)), stages - 1)), len(layers)]
    in_a_stage = ranks.get("tensor_ranks", 1) * ranks.get("prefill_context_ranks", 1)
    by_rank = [dict(named[cuts[s] : cuts[s + 1]]) for s in range(stages) for _ in range(in_a_stage)]
    return Model(kinds, layers, ranks, speculation, by_rank)


def _draft_layer(rng, first, method, ranks):
    may_slide = first.kind != "mla" and not any("context" in name for name in ranks)
    if method in PROJECTING and may_slide and rng.random() < 0.5:
        first = _layer(rng, "sliding", rng.choice([4, first.block_tokens]))
    elif first.kind == "recurrent":
        first = _layer(rng, "full", first.block_tokens)
    return replace(first, is_draft=True)


def _layer(rng, kind, block_tokens):
    if kind == "recurrent":
        is_on_gpu = RELEASE >= 35 and rng.random() < 0.6
        return Layer(kind, block_tokens, padded_bytes=_PAGE_BYTES, has_checkpoints=is_on_gpu)
    window = rng.choice([3, 5, 8, 9, 12, 17, 26])
    return Layer(
        kind,
        block_tokens,
        window,
        head_size=_PAGE_BYTES // 8 // block_tokens * (1 + (kind == "mla")),
    )


def _draw_ranks(rng, kinds):
    choices = [{"tensor_ranks": count} for count in (1, 1, 1, 2, 3, 4)]
    if "ring" not in kinds:
        choices += [{"pipeline_ranks": 2}, {"pipeline_ranks": 3}]
    if kinds in (("full",), ("mla",)):
        choices += [
            {"tensor_ranks": 4},
            {"tensor_ranks": 4, "pipeline_ranks": 2},
            {"tensor_ranks": 4, "decode_context_ranks": 2},
            {"tensor_ranks": 4, "decode_context_ranks": 2},
            {"tensor_ranks": 2, "prefill_context_ranks": 2},
        ]
    return rng.choice(choices)
