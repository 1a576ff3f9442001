"""The registry of kernel cases: every size and format at which a kernel is checked or timed.

The check at start-up, `doctor` and the tests all read it.
"""

from collections.abc import Iterator
from functools import partial

from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.limits import BLOCK
from mtp_jax.ops import SMS, Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.selfcheck import cases, sampler_cases, step_cases
from mtp_jax.ops.selfcheck.case import Recipe
from mtp_jax.quant.fp8 import FP8
from mtp_jax.quant.grouped import INT8
from mtp_jax.quant.integers import Gptq

_BF16 = "bfloat16"
_INT8 = Gptq(code=INT8, group=128, scale_dtype="float16")
ROUNDED = Numerics(exact=False)
_EXACT = Numerics(exact=True)

# The sizes of Qwen3-Next-80B.
NEXT_DELTA = (16, 32, 128, 128)  # Key heads, value heads, and the width of each.
NEXT_HEADS = (16, 2, 256)  # Query heads, KV heads, and their width.
NEXT_ROUTER = Router(10, renormalise=True)
NEXT_PROJECTIONS = (8192, 4096, 32, 32)  # The outputs of a DeltaNet layer's input projections.

SMALL: list[Recipe] = [
    partial(cases.linear_case, 3, (200, 256), _BF16, ROUNDED, bare=True),
    partial(cases.linear_case, 70, (192, 256), FP8, _EXACT),
    partial(step_cases.linears_case, 4, 128, (1, 48, 128), FP8, ROUNDED, gated=64),
    partial(step_cases.add_norm_case, 3, 256, narrow=True),
    partial(cases.experts_case, 11, 2, (3, 128, 64), FP8, ROUNDED),
    partial(step_cases.mixture_case, 11, Router(2, renormalise=True), (3, 128, 64), FP8, ROUNDED),
    partial(step_cases.mixture_case, 2, Router(2, renormalise=True), (2, 128, 128), FP8, ROUNDED),
    partial(step_cases.attention_step_case, 257, 3, (4, 2, 256), ROUNDED, first=1),
    partial(cases.attention_case, 140, BLOCK, (1, 1, 256), ROUNDED),
    partial(cases.delta_prefill_case, 2, (1, 1, 128, 128), ROUNDED),
    partial(step_cases.delta_step_case, 2, 3, (1, 2, 128, 128), ROUNDED),
    partial(step_cases.delta_keep_case, 2, 2, 3, (1, 2, 128, 128)),
    partial(step_cases.delta_output_case, 3, 2, 64, FP8, ROUNDED),
    partial(step_cases.shortlist_case, 2, (256, 128), _BF16, ROUNDED, whole=False),
    partial(sampler_cases.draw_case, 3, 2100),
    partial(sampler_cases.score_case, 2, 2100),
]
"""Cases that Pallas's interpreter finishes in seconds. A CPU also times these."""

NATIVE: list[Recipe] = [
    partial(cases.linear_case, 13, (200, 2080), _BF16, _EXACT),
    partial(cases.linear_case, 13, (200, 512), FP8, _EXACT),
    partial(cases.linear_case, 29, (200, 512), "Q5_K", ROUNDED),
    partial(cases.linear_case, 3, (200, 512), "Q6_K", _EXACT),
    partial(step_cases.linears_case, 130, 1056, (200,), _BF16, ROUNDED),
    partial(step_cases.mixture_case, 130, Router(3, True), (7, 256, 96), _BF16, ROUNDED),
    partial(step_cases.attention_step_case, 578, BLOCK, NEXT_HEADS, ROUNDED),
    partial(cases.delta_prefill_case, 2, (1, 1, 128, 128), ROUNDED),
    partial(step_cases.delta_step_case, 2, 3, (1, 2, 128, 128), ROUNDED),
]
"""Cases for each of the C++ kernels."""

TIMED: list[Recipe] = [
    partial(cases.linear_case, 4, (151936, 2048), _BF16, ROUNDED, bare=True),
    partial(cases.linear_case, 4, (17408, 5120), FP8, ROUNDED),
    partial(cases.linear_case, 4, (17408, 5120), "int4", ROUNDED),
    partial(step_cases.linears_case, 4, 2048, NEXT_PROJECTIONS, FP8, ROUNDED),
    partial(step_cases.linears_case, 2048, 2048, NEXT_PROJECTIONS, FP8, ROUNDED),
    partial(step_cases.add_norm_case, 4, 2048, narrow=True),
    partial(step_cases.mixture_case, 4, NEXT_ROUTER, (125, 2048, 512), FP8, ROUNDED),
    partial(step_cases.mixture_case, 512, NEXT_ROUTER, (125, 2048, 512), FP8, ROUNDED),
    partial(step_cases.attention_step_case, 32768, 4, NEXT_HEADS, ROUNDED),
    partial(step_cases.attention_step_case, 8192, BLOCK, NEXT_HEADS, ROUNDED),
    partial(cases.delta_prefill_case, 32, NEXT_DELTA, ROUNDED),
    partial(step_cases.delta_step_case, 1, 4, NEXT_DELTA, ROUNDED),
    partial(step_cases.delta_step_case, 32, 4, NEXT_DELTA, ROUNDED),
    partial(step_cases.delta_keep_case, 12, 32, 4, NEXT_DELTA),
    partial(step_cases.delta_output_case, 4, 32, 2048, FP8, ROUNDED),
    partial(step_cases.shortlist_case, 1, (151936, 2048), _BF16, ROUNDED, whole=False),
    partial(sampler_cases.draw_case, 1, 151936),
    partial(sampler_cases.score_case, 4, 151936),
]
"""Cases that a GPU times. They have the shapes of Qwen3-Next-80B and Qwen3.6-27B, and most move
more bytes than the GPU's cache holds."""

REAL: list[Recipe] = [
    *TIMED,
    partial(step_cases.linears_case, 144, 4096, (2048,), FP8, ROUNDED),
    partial(step_cases.linears_case, 2048, 4096, (2048,), FP8, _EXACT),
    partial(cases.linear_case, 130, (1, 2048), _BF16, _EXACT),
    partial(cases.experts_case, 130, 10, (32, 2048, 512), _BF16, _EXACT),
    partial(cases.attention_case, 4099, BLOCK, NEXT_HEADS, _EXACT),
    partial(step_cases.linears_case, 64, 2048, (512, 1), FP8, ROUNDED, gated=512),
    partial(step_cases.mixture_case, 130, NEXT_ROUTER, (32, 2048, 512), FP8, _EXACT),
    partial(step_cases.attention_step_case, 4099, 9, (24, 4, 256), _EXACT, first=1),
    partial(step_cases.attention_step_case, 4099, BLOCK, (24, 4, 256), _EXACT, first=1),
    partial(step_cases.attention_step_case, 4099, BLOCK, NEXT_HEADS, ROUNDED, fp8=True),
    partial(step_cases.attention_step_case, 4099, 4, (32, 8, 128), ROUNDED, style=step_cases.QWEN3),
    partial(
        step_cases.attention_step_case, 578, BLOCK, (9, 3, 64), ROUNDED, style=step_cases.LLAMA
    ),
    partial(cases.delta_prefill_case, 4, (16, 48, 128, 128), _EXACT),
    partial(step_cases.linears_case, 80, 5120, (), FP8, ROUNDED, gated=17408),
    partial(step_cases.delta_output_case, 320, 48, 5120, FP8, ROUNDED),
    partial(step_cases.linears_case, 320, 5120, (48,), "int4", ROUNDED, gated=17408),
    partial(step_cases.mixture_case, 130, NEXT_ROUTER, (32, 2048, 512), "NVFP4", ROUNDED),
    partial(step_cases.linears_case, 320, 2048, (8192,), _INT8, ROUNDED, gated=512),
    partial(sampler_cases.draw_case, 24, 248320),
]
"""Cases that a GPU checks against the reference: the timed ones, and some awkward sizes."""

LARGE: list[Recipe] = [
    partial(step_cases.mixture_case, 4, NEXT_ROUTER, (32, 2048, 512), FP8, ROUNDED),
    partial(step_cases.attention_step_case, 578, 4, NEXT_HEADS, ROUNDED),
    partial(cases.delta_prefill_case, 4, NEXT_DELTA, ROUNDED),
    partial(step_cases.delta_step_case, 3, 4, NEXT_DELTA, ROUNDED),
]
"""Cases that a GPU also runs at the far end of a stack, a pool or a state of many gigabytes."""


def start_up_cases(footprint: Footprint) -> Iterator[Recipe]:
    """Small cases for every kernel that the model uses, in its own widths and weight formats.

    An operation that serves both programs is checked at a prefill's size. The case's rerun then
    checks it at a decode's size, and requires the same bits of both.
    """
    shard = footprint.shard
    kinds = footprint.formats
    matrix_kinds = {kinds[path] for path, x in footprint.weights.items() if len(x.shape) == 2}
    gated_kinds = {kind for path, kind in kinds.items() if ".gate_proj." in path}
    expert_kinds = {kind for path, kind in kinds.items() if ".experts." in path}
    output_kind = kinds[footprint.output_path]
    hidden = shard.hidden_size
    output = (1024, hidden)
    heads = (shard.query_heads, shard.kv_heads, shard.head_dim)
    delta = (shard.key_heads, shard.value_heads, shard.key_dim, shard.value_dim)
    experts = (8, hidden, footprint.config.mixture.expert_width if footprint.config.mixture else 0)
    router = Router(2, renormalise=True)
    numerics = Numerics(exact=footprint.dtype == "float32")
    # There are fewer than SMS // G KV splits, so each has several pages.
    context = (SMS // shard.kv_heads + 2) * BLOCK + 30
    yield partial(cases.linear_case, 36, output, output_kind, numerics, bare=True)
    yield partial(step_cases.shortlist_case, 3, output, output_kind, numerics, whole=False)
    for kind in sorted(matrix_kinds, key=str):
        # A decode splits a sum this long, and a prefill of five blocks folds those splits itself.
        yield partial(step_cases.linears_case, 5 * BLOCK, 4096, (512,), kind, numerics)
    for kind in sorted(gated_kinds, key=str):
        narrow = (1, shard.value_heads) if shard.is_recurrent else ()
        yield partial(step_cases.linears_case, 130, hidden, narrow, kind, numerics, gated=512)
    for kind in sorted(expert_kinds, key=str):
        for tokens in (16, 600):  # The rerun of each takes the path for a few tokens.
            yield partial(step_cases.mixture_case, tokens, router, experts, kind, numerics)
    fp8 = shard.kv_scales is not None
    style = step_cases.AttentionStyle(
        shard.output_gate, shard.qk_norm, shard.rotary_dim / shard.head_dim
    )
    attention = partial(step_cases.attention_step_case, fp8=fp8, style=style)
    for window in (BLOCK, 4):
        yield partial(attention, context, window, heads, numerics)
    for kind in sorted({kind for path, kind in kinds.items() if ".out_proj." in path}, key=str):
        yield partial(step_cases.delta_output_case, 36, shard.value_heads, hidden, kind, numerics)
    yield partial(step_cases.add_norm_case, 36, hidden, narrow=not numerics.exact)
    if shard.is_recurrent:
        # Prefill comes last, because it is compared with decode's kernels if they have passed.
        yield partial(step_cases.delta_keep_case, 2, 3, 4, delta, shard.conv_width)
        yield partial(step_cases.delta_step_case, 3, 4, delta, numerics, shard.conv_width)
        yield partial(cases.delta_prefill_case, 4, delta, numerics, shard.conv_width)
    yield partial(sampler_cases.draw_case, 6, shard.vocab_size)
    yield partial(sampler_cases.score_case, 3, shard.vocab_size)
