"""Which form of each operation the engine uses. On a GPU, `auto` trusts no kernel unchecked."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import jax

from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.errors import InputError
from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.native import build
from mtp_jax.ops.selfcheck import cases, sampler_cases, step_cases
from mtp_jax.ops.selfcheck.checks import check
from mtp_jax.ops.storage import Fp8Weight

_RUNS = 10
_CONSEQUENCE = (
    "which is slower and sums in an order that depends on the batch, so the output may vary with "
    "the batch and the number of drafts"
)


def choose_kernels(wanted: str, footprint: Footprint) -> Kernels:
    """`auto` takes the kernels on a GPU that can run them. `pallas` never falls back."""
    gpu = jax.default_backend() == "gpu"
    if not gpu and wanted != "pallas":
        return Kernels(native=wanted == "auto" and native_unsupported_reason() is None)
    obstacle = machine_unsupported_reason() or model_unsupported_reason(footprint)
    if wanted == "pallas":
        if obstacle:
            raise InputError(f"kernels='pallas' needs {obstacle}")
        return Kernels(OPERATIONS, gpu)
    if wanted == "auto" and not obstacle:
        return vetted(Kernels(OPERATIONS, gpu), start_up_cases(footprint))
    cause = "kernels='xla'" if wanted == "xla" else f"the kernels need {obstacle}"
    warnings.warn(f"{cause}; XLA's form of each operation runs, {_CONSEQUENCE}", stacklevel=2)
    return Kernels(gpu=True)


def describe_kernels(kernels: Kernels) -> str:
    """With the hardware that they run on, which decides how they round."""
    cpu = " and ".join(build.instructions()) or "a CPU"
    return f"{kernels} kernels on {jax.devices()[0].device_kind if kernels.gpu else cpu}"


@cache
def native_unsupported_reason() -> str | None:
    """What a CPU's kernels need that this machine lacks. They are built and checked once."""
    if obstacle := build.unsupported_reason():
        return obstacle
    for case in (
        cases.linear_case(13, (101, 1056), "bfloat16", Numerics(exact=False, prefill=False)),
        cases.linear_case(70, (101, 288), "bfloat16", Numerics(exact=False, prefill=True)),
        step_cases.delta_step_case(2, 3, (1, 2, 64, 16), Numerics(exact=True, prefill=False)),
    ):
        if fault := check(case, Kernels(native=True)).fault:
            return f"a sound build, but {case.operation} {fault}"
    return None


def machine_unsupported_reason() -> str | None:
    """What the kernels need that this installation lacks."""
    if jax.__version_info__ < (0, 11, 2):
        return f"jax 0.11.2 or newer, on Python 3.12 or newer; this is jax {jax.__version__}"
    device = jax.devices()[0]
    if device.platform == "gpu" and not device.compute_capability.startswith("9."):
        return f"a Hopper GPU, not {device.device_kind}"
    return None


def model_unsupported_reason(footprint: Footprint) -> str | None:
    """What the kernels need that the model's sizes lack. Every published model has it."""
    config = footprint.config
    if (config.key_dim, config.value_dim) != (128, 128):
        return f"DeltaNet heads of 128 x 128, not {config.value_dim} x {config.key_dim}"
    if config.head_dim % 64 or config.head_dim > 256:
        return f"a head_dim that is a multiple of 64, up to 256, not {config.head_dim}"
    for path, weight in footprint.weights.items():
        if len(weight.shape) > 1 and "conv1d" not in path:
            sizes = weight.block if isinstance(weight, Fp8Weight) else weight.shape[-1:]
            if any(size % 64 for size in sizes):
                return f"widths that are multiples of 64, but a device has {weight.shape} of {path}"
    return None


def vetted(kernels: Kernels, work: Iterable[cases.Recipe]) -> Kernels:
    """Without those kernels that fail a case."""
    for case in (recipe() for recipe in work):
        if case.operation in kernels.pallas and (fault := check(case, kernels, _RUNS).fault):
            kernels = replace(kernels, pallas=kernels.pallas - {case.operation})
            warnings.warn(
                f"the {case.operation} kernel {fault}; its XLA twin takes over, {_CONSEQUENCE}. "
                "`mtp-jax doctor` says more",
                stacklevel=2,
            )
    return kernels


def start_up_cases(footprint: Footprint) -> Iterator[cases.Recipe]:
    """Small work of the model's own widths and types."""
    share = footprint.shard
    mixture = footprint.mixture
    formats = footprint.formats
    hidden = share.hidden_size
    heads = (share.query_heads, share.kv_heads, share.head_dim)
    delta = share.key_heads, share.value_heads, share.key_dim, share.value_dim
    dense = sorted({formats[path] for path, x in footprint.weights.items() if len(x.shape) == 2})
    routed = sorted({kind for path, kind in formats.items() if ".experts." in path})
    stacks = (8, hidden, mixture.expert_width if mixture else 0)
    exact = footprint.dtype == "float32"
    decode = Numerics(exact, prefill=False)
    prefill = Numerics(exact, prefill=True)
    for kind in dense:
        yield partial(cases.linear_case, 130, (512, hidden), kind, prefill)
        yield partial(cases.linear_case, 36, (512, hidden), kind, decode)
        yield partial(step_cases.linears_case, 36, 4096, (512,), kind, decode)
        yield partial(
            step_cases.linears_case, 36, hidden, (1, share.value_heads), kind, decode, gated=512
        )
    for kind in routed:
        yield partial(cases.experts_case, 130, 2, stacks, kind, prefill)
        yield partial(
            step_cases.mixture_case, 36, Router(2, renormalise=True), stacks, kind, decode
        )
    yield partial(cases.attention_case, 9 * BLOCK + 2, 4, heads, prefill)
    yield partial(step_cases.attention_step_case, 9 * BLOCK + 2, 4, heads, decode)
    yield partial(step_cases.add_norm_case, 36, hidden, narrow=not exact)
    yield partial(cases.delta_prefill_case, 4, delta, prefill)
    yield partial(step_cases.delta_step_case, 3, 4, delta, decode, share.conv_width)
    yield partial(step_cases.delta_keep_case, 2, 3, 4, delta, share.conv_width)
    output = formats.get("lm_head.weight", formats["embed_tokens.weight"])
    yield partial(step_cases.shortlist_case, 3, (1024, hidden), output, decode, whole=False)
    yield partial(sampler_cases.draw_case, 6, share.vocab_size)
    yield partial(sampler_cases.score_case, 3, share.vocab_size)
