"""A DFlash drafter's settings, and the tensors that they imply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mtp_jax.config import ModelConfig, Rope, parse_rope
from mtp_jax.drafters.dflash.speculators import as_the_authors_write, is_speculators
from mtp_jax.errors import InputError, require_bool, require_choice, require_int, require_real
from mtp_jax.utils.json_fields import optional_object, require_list, without_nulls

ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}
OUTPUT_MATRIX = "lm_head.weight"
ID_OFFSETS = "d2t"  # Row i of a drafter's own output matrix is for the target's token i + d2t[i].
# Settings with which the authors' package or vLLM would build another network than ours.
_FIXED = {
    **dict.fromkeys(
        ("attention_bias", "attention_sink_bias", "add_swa_attention_sink_bias"), False
    ),
    **dict.fromkeys(("causal_head", "has_own_lm_head"), False),
    **dict.fromkeys(("is_neox_style", "use_aux_hidden_state"), True),
    **dict.fromkeys(("attention_value_scale", "logit_scale"), 1),
    "quantization_config": None,
    "hidden_act": "silu",
}
_OWN_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("draft_vocab_size", "sample_from_anchor"),
    *("causal", "is_causal", "use_swa", "swa_window_size"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
}
"""The keys of `dflash_config` that are followed."""
_LAYER_TYPES = "full_attention", "sliding_attention"
_USUAL_WINDOW = 4096  # This and the next are the defaults of transformers' Qwen3Config.
_USUAL_FULL_LAYERS = 28
_MAX_LAYERS = 64


@dataclass(frozen=True)
class Additions:
    """What DFlash 2 adds: a short convolution along the block, and a selector of candidates."""

    conv_taps: int
    conv_group: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class DFlashConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    query_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    norm_eps: float
    windows: tuple[int | None, ...]  # For each layer, its sliding window, or None if it has none.
    causal: tuple[bool, ...]  # For each layer, whether a block's tokens see only earlier ones.
    target_layers: int | None  # If it is stated, the last of them is read after the final norm.
    target_layer_ids: tuple[int, ...]
    block_size: int  # The last token emitted, and the drafts.
    mask_token_id: int
    from_anchor: bool  # Whether each position predicts the next one's token, and not its own.
    draft_vocab_size: int  # If it is less than the target's, the drafter has an output matrix.
    embedding_scale: float
    logit_scale: float
    logit_cap: float
    additions: Additions | None
    is_float32: bool

    @property
    def has_own_vocabulary(self) -> bool:
        return self.draft_vocab_size < self.vocab_size

    def require_fits(self, target: ModelConfig) -> None:
        if (last := max(self.target_layer_ids)) >= target.num_layers and not self.target_layers:
            raise InputError(
                f"it was made for another target: it reads layer {last + 1} of {target.num_layers}"
            )
        for name, ours, theirs in (
            ("hidden_size", self.hidden_size, target.hidden_size),
            ("vocab_size", self.vocab_size, target.vocab_size),
            ("num_target_layers", self.target_layers or target.num_layers, target.num_layers),
        ):
            if ours != theirs:
                raise InputError(
                    f"it was made for another target: its {name} is {ours}, not {theirs}"
                )

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.hidden_size
        queries = self.query_heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "self_attn.q_proj.weight": (queries, hidden),
            "self_attn.k_proj.weight": (keys, hidden),
            "self_attn.v_proj.weight": (keys, hidden),
            "self_attn.o_proj.weight": (hidden, queries),
            "self_attn.q_norm.weight": (self.head_dim,),
            "self_attn.k_norm.weight": (self.head_dim,),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (self.mlp_width, hidden),
            "mlp.up_proj.weight": (self.mlp_width, hidden),
            "mlp.down_proj.weight": (hidden, self.mlp_width),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "fc.weight": (hidden, len(self.target_layer_ids) * hidden),
            "hidden_norm.weight": (hidden,),
            "norm.weight": (hidden,),
        }
        if self.has_own_vocabulary:
            shapes[OUTPUT_MATRIX] = (self.draft_vocab_size, hidden)
            shapes[ID_OFFSETS] = (self.draft_vocab_size,)
        if more := self.additions:
            terms = 2 * more.conv_taps * hidden // more.conv_group
            for conv in ("attention_conv", "mlp_conv"):
                layer[f"{conv}.base_kernel"] = (2, more.conv_taps, hidden)
                layer[f"{conv}.kernel_projection.weight"] = (terms, hidden)
            codebook = (self.vocab_size, more.selector_rank)
            shapes["candidate_selector.predecessor_codebook"] = codebook
            shapes["candidate_selector.successor_codebook"] = codebook
            shapes["candidate_selector.hidden_projection.weight"] = (more.selector_rank, hidden)
        for number in range(len(self.windows)):
            shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
        return shapes


def usual_target_layer_ids(target_layers: int, count: int) -> list[int]:
    """The authors' default: evenly spaced from the second layer to the third from the end."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]


def parse_dflash_config(published: Mapping[str, Any]) -> DFlashConfig:
    """A missing setting has the value that the authors' package gives it, or is an error."""
    is_translated = is_speculators(published)
    settings = _settings(as_the_authors_write(published) if is_translated else published)
    named = settings.get("architectures")
    architecture = named[0] if isinstance(named, list) and named else named
    require_choice("architectures", architecture, list(ARCHITECTURES.values()))

    def size(key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        return require_int(key, settings.get(key, default), 1, most)

    def number(key: str, default: float) -> float:
        return require_real(key, settings.get(key, default), 0)

    layers = size("num_hidden_layers", most=_MAX_LAYERS)
    sliding = _sliding_layers(settings, layers)
    target_layers = None if is_translated else size("num_target_layers")
    usual_ids = target_layers and usual_target_layer_ids(target_layers, layers)
    target_layer_ids = settings.get("target_layer_ids", usual_ids)
    if not target_layer_ids:
        raise InputError("target_layer_ids must name a layer")
    if size("num_attention_heads") % size("num_key_value_heads"):
        raise InputError("num_attention_heads must be a multiple of num_key_value_heads")
    additions = None
    if architecture == ARCHITECTURES["dflash2"]:
        additions = Additions(
            size("conv_kernel_size", most=64),
            size("conv_group_size"),
            size("selector_rank"),
            size("selector_top_k", most=size("vocab_size")),
        )
        if size("hidden_size") % additions.conv_group:
            raise InputError("hidden_size must be a multiple of conv_group_size")
    head_dim = size("head_dim", 128)
    return DFlashConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        mlp_width=size("intermediate_size"),
        query_heads=size("num_attention_heads"),
        kv_heads=size("num_key_value_heads"),
        head_dim=head_dim,
        rope=parse_rope(settings, head_dim, usual_fraction=1.0),
        norm_eps=number("rms_norm_eps", 1e-6),
        windows=_windows(settings, sliding),
        causal=_causality(settings, sliding),
        target_layers=target_layers,
        target_layer_ids=tuple(
            require_int("each of target_layer_ids", layer_id, 0, (target_layers or 2**31) - 1)
            for layer_id in require_list("target_layer_ids", target_layer_ids)
        ),
        block_size=require_int("block_size", settings.get("block_size", 16), 2),
        mask_token_id=require_int(
            "mask_token_id", settings.get("mask_token_id"), 0, size("vocab_size") - 1
        ),
        from_anchor=_switch(settings, "sample_from_anchor"),
        draft_vocab_size=size("draft_vocab_size", size("vocab_size"), most=size("vocab_size")),
        embedding_scale=number("input_embedding_scale", 1.0),
        logit_scale=number("output_multiplier", 1.0),
        logit_cap=number("final_logit_softcapping", 0.0),
        additions=additions,
        is_float32=settings.get("dtype", settings.get("torch_dtype")) == "float32",
    )


def _settings(published: Mapping[str, Any]) -> dict[str, Any]:
    """The top level and `dflash_config` together, if they ask for nothing that we would ignore."""
    top = without_nulls(published)
    own = without_nulls(optional_object(published, "dflash_config"))
    settings = top | own
    fixed = _FIXED | {"target_hidden_size": settings.get("hidden_size")}
    for level in (top, own):
        for key, value in fixed.items():
            if level.get(key, value) != value:
                raise InputError(f"{key}={level[key]!r:.60} is not supported")
    if unknown := own.keys() - _OWN_KEYS - fixed.keys():
        raise InputError(
            f"dflash_config has the unknown key {min(unknown)!r:.60}, which may change the network"
        )
    return settings


def _switch(settings: Mapping[str, Any], key: str) -> bool:
    return require_bool(key, settings.get(key, False))


def _sliding_layers(settings: Mapping[str, Any], layers: int) -> list[bool]:
    """Whether each layer is of the type `sliding_attention`."""
    if "layer_types" not in settings:
        full = settings.get("max_window_layers", _USUAL_FULL_LAYERS)
        first = require_int("max_window_layers", full, 0)
        return [_switch(settings, "use_sliding_window") and at >= first for at in range(layers)]
    kinds = require_list("layer_types", settings["layer_types"])
    if len(kinds) != layers:
        raise InputError(f"layer_types must list num_hidden_layers={layers} layers")
    return [require_choice("layer_types", kind, _LAYER_TYPES) == _LAYER_TYPES[1] for kind in kinds]


def _windows(settings: Mapping[str, Any], sliding: list[bool]) -> tuple[int | None, ...]:
    """As in vLLM, `use_swa` gives every layer a window unless the types single some out."""
    if not any(sliding):
        sliding = [_switch(settings, "use_swa")] * len(sliding)
    if not any(sliding):
        return (None,) * len(sliding)
    if "swa_window_size" not in settings and not _switch(settings, "use_sliding_window"):
        raise InputError(
            "some layers have a sliding window, but use_sliding_window is not true and there is no "
            "swa_window_size; engines differ on what that means, so set one of them"
        )
    key = "swa_window_size" if "swa_window_size" in settings else "sliding_window"
    window = require_int(key, settings.get(key, _USUAL_WINDOW), 1, 2**31 - 1)
    return tuple(window if one else None for one in sliding)


def _causality(settings: Mapping[str, Any], sliding: list[bool]) -> tuple[bool, ...]:
    """Unless the config says otherwise, the layers of the sliding type are the causal ones."""
    stated = {_switch(settings, key) for key in ("is_causal", "causal") if key in settings}
    if len(stated) > 1:
        raise InputError("is_causal and causal contradict each other")
    return tuple(stated) * len(sliding) or tuple(sliding)
