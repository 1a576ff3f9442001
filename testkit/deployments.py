"""The models and cards that the project is meant for."""

from dataclasses import replace

from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.engine.options import Options
from mtp_jax.ops.pallas.architecture import Architecture
from mtp_jax.tools.plan.cards import CARDS, Card
from mtp_jax.tools.plan.plan import capacity_on
from testkit import PUBLISHED
from testkit.tiny import FP8_CONFIG

NEXT = PUBLISHED / "Qwen3-Next-80B-A3B-Instruct"
DENSE = PUBLISHED / "Qwen3.6-27B"
MOE = PUBLISHED / "Qwen3.6-35B-A3B"
FP8 = {"hf_overrides": FP8_CONFIG}
_IN_GROUPS = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
_INT4 = {"quant_method": "compressed-tensors", "config_groups": {"all": _IN_GROUPS}}
INT4 = {"hf_overrides": {"quantization_config": _INT4 | {"ignore": ["lm_head"]}}}
NVFP4 = {
    "hf_overrides": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
}
EIGHT_LONG = {"max_num_seqs": 8, "max_model_len": 65536}
FOUR_AT_ONCE = {"max_num_seqs": 4}
DEPLOYMENTS = {
    "80B-FP8-1xH200": (CARDS["h200"], {"model": NEXT, **FP8}),
    "80B-FP8-2xH100": (CARDS["h100"], {"model": NEXT, "tensor_parallel_size": 2, **FP8}),
    "80B-BF16-4xH200": (CARDS["h200"], {"model": NEXT, "tensor_parallel_size": 4}),
    "80B-int4-1xH100": (CARDS["h100"], {"model": NEXT, **INT4}),
    "35B-NVFP4-1xH100": (CARDS["h100"], {"model": MOE, "kv_cache_dtype": "fp8", **NVFP4}),
    "27B-FP8-1xH100": (CARDS["h100"], {"model": DENSE, **FP8}),
    "27B-FP8-2xH100": (
        CARDS["h100"],
        {"model": DENSE, "tensor_parallel_size": 2, **FP8, **EIGHT_LONG},
    ),
    "27B-FP8-48GB": (Card("GPU", 48 * 10**9, None, architecture=None), {"model": DENSE, **FP8}),
}
OTHER_CARDS = {
    "27B-FP8-1xPRO5000": (CARDS["rtx-pro-5000"], {"model": DENSE, **FP8}),
    "27B-int4-1x4090": (CARDS["rtx-4090"], {"model": DENSE, **INT4, **FOUR_AT_ONCE}),
    "27B-int4-1x3090": (CARDS["rtx-3090"], {"model": DENSE, **INT4, **FOUR_AT_ONCE}),
    "27B-int4-1xA100": (CARDS["a100"], {"model": DENSE, **INT4}),
    "35B-FP8-1xA100": (CARDS["a100"], {"model": MOE, "kv_cache_dtype": "fp8", **FP8}),
    "35B-NVFP4-1x5090": (CARDS["rtx-5090"], {"model": MOE, **NVFP4}),
    "35B-NVFP4-1xB200": (CARDS["b200"], {"model": MOE, "kv_cache_dtype": "fp8", **NVFP4}),
    # The kernels do not know these two architectures by name.
    "27B-FP8-sm_103": (
        replace(CARDS["b200"], architecture=Architecture((10, 3), 227 << 10)),
        {"model": DENSE, **FP8},
    ),
    "27B-int4-sm_121": (
        replace(CARDS["rtx-pro-6000"], architecture=Architecture((12, 1), 99 << 10)),
        {"model": DENSE, **INT4},
    ),
}
ATTENTION_ONLY = {"Qwen3-8B-1xH100": (CARDS["h100"], {"model": PUBLISHED / "Qwen3-8B-Base"})}
REPORTED_KERNELS = set()
"""Mosaic reports a kernel only the first time that a process compiles it, in whichever test."""


def planned(name, memory=None, **changes):
    card, settings = (DEPLOYMENTS | OTHER_CARDS | ATTENTION_ONLY)[name]
    card = replace(card, memory=memory or card.memory)
    options = Options(**{"num_speculative_tokens": 3} | settings | changes)
    return card, options, capacity_on(card, options)


def cut(capacity, full_attention=None):
    """Keep only these layers, by default two that cover both kinds. Widths, slots and pool stay."""
    whole = capacity.footprint
    full_attention = full_attention or (not whole.config.is_recurrent, True)
    mlps = whole.config.mlps[: len(full_attention)]
    config = replace(whole.config, full_attention=full_attention, mlps=mlps)
    formats = expected_formats(config, "bfloat16")
    return replace(capacity, footprint=replace(whole, config=config, formats=formats))
