"""Translates a config of the `speculators` library into the form of DFlash's authors."""

from collections.abc import Mapping
from typing import Any

from mtp_jax.errors import require_bool, require_choice, require_int
from mtp_jax.utils.json_fields import optional_object, require_list, without_nulls

UNUSED_TENSORS = ("t2d", "embed_tokens.weight", "verifier_lm_head.weight", "verifier_norm.weight")
"""The first repeats `d2t`. The others are frozen copies of the target model's own."""
_ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}


def is_speculators(published: Mapping[str, Any]) -> bool:
    return published.get("speculators_model_type") is not None


def as_the_authors_write(published: Mapping[str, Any]) -> dict[str, Any]:
    """It does not say how many layers the target has, so `num_target_layers` is left out."""
    top = without_nulls(published)
    method = require_choice("speculators_model_type", top["speculators_model_type"], _ARCHITECTURES)
    layer = without_nulls(optional_object(top, "transformer_layer_config"))
    require_choice(
        "transformer_layer_config's model_type", layer.get("model_type", "qwen3"), ["qwen3"]
    )
    key = "aux_hidden_state_layer_ids"  # They count the embedding as layer 0.
    ids = [require_int(f"each of {key}", one, 1) - 1 for one in require_list(key, top.get(key))]
    key = "sliding_window_non_causal"
    # As in that library's training, a layer without a window is never causal.
    causality = {"causal": False} if require_bool(key, top.get(key, method == "dflash2")) else {}
    return {
        "block_size": 8,
        **layer,
        **top,
        "architectures": [_ARCHITECTURES[method]],
        "dflash_config": {"target_layer_ids": ids, **causality},
    }
