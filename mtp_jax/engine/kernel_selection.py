"""Choosing the backend of each operation.

With `kernels="auto"`, a GPU runs a Pallas kernel only after the kernel has passed a start-up check
on that GPU, at the model's own widths. Most operations are not batch-invariant in XLA on a GPU, so
an engine that would need XLA for one of them is refused. A model that only scores falls back.
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import jax

from mtp_jax.engine.kernel_cases import start_up_cases
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.errors import InputError
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.native import build
from mtp_jax.ops.pallas import architecture
from mtp_jax.ops.pallas import weights as pallas_weights
from mtp_jax.ops.selfcheck.case import Recipe
from mtp_jax.ops.selfcheck.checks import check
from mtp_jax.ops.selfcheck.native import cpu_kernels

PALLAS_JAX = "0.11.2"  # The only release on which the kernels are known to lower.
_START_UP_RUNS = 10
# On a GPU, the XLA backend of these operations sums each row in a fixed order, or only copies.
_INVARIANT_IN_XLA = {"draw", "score", "delta_keep"}
_VARYING = (
    "the output may vary with the batch, the number of drafts, the prefix cache and preemption, "
    "and scoring an answer may not give its own log-probabilities"
)
# The oracle's imitation runs these operations' kernels through a second operation too. The start-up
# check of the first stands for both, so they fall back together.
_SHARING_KERNELS = {
    "linears": "linear",
    "mixture": "routed_experts",
    "attention_step": "paged_attention",
}


def choose_kernels(wanted: str, footprint: Footprint, *, promise: bool = True) -> Kernels:
    """Apply the option `kernels`. On a GPU, `auto` keeps the `promise` or raises an InputError."""
    gpu = jax.default_backend() == "gpu"
    if not gpu and wanted != "pallas":
        return cpu_kernels() if wanted == "auto" else Kernels()
    kernels = gpu_kernels(wanted, footprint, machine_unsupported_reason(), promise=promise)
    if wanted == "pallas":
        return replace(kernels, gpu=gpu)
    if kernels.pallas:
        return vetted(kernels, start_up_cases(footprint), promise=promise)
    if promise:  # Then the user has asked for XLA.
        warnings.warn(f"with kernels='xla' a GPU is slower, and {_VARYING}", stacklevel=2)
    return kernels


def gpu_kernels(
    wanted: str, footprint: Footprint, machine_reason: str | None, *, promise: bool = True
) -> Kernels:
    """What a GPU runs if every kernel passes its start-up check. This needs no device."""
    if wanted == "xla":
        return Kernels(gpu=True)
    reason = machine_reason or model_unsupported_reason(footprint)
    if not reason:
        return Kernels(OPERATIONS, gpu=True)
    if wanted == "pallas":
        raise InputError(f"kernels='pallas' needs {reason}")
    _fall_back(f"the Pallas kernels need {reason}", breaks_promise=promise)
    return Kernels(gpu=True)


def _fall_back(cause: str, breaks_promise: bool) -> None:
    """Refuse, or else say that the slower backend is about to be used."""
    if breaks_promise:
        raise InputError(
            f"{cause}. To run all the same, pass kernels='xla' (--kernels xla); then {_VARYING}"
        )
    warnings.warn(f"{cause}; the slower XLA backend runs instead", stacklevel=3)


def describe_kernels(kernels: Kernels) -> str:
    """Name the backends and the hardware, which together decide how results are rounded."""
    if kernels.gpu:
        hardware = jax.devices()[0].device_kind
    else:
        hardware = " and ".join(build.instructions()) or "a CPU"
    return f"{kernels} kernels on {hardware}"


def machine_unsupported_reason() -> str | None:
    """What the Pallas kernels need that this machine or its installation lacks, if anything."""
    if jax.__version__ != PALLAS_JAX:
        return f"jax {PALLAS_JAX}, on Python 3.12 or newer; this is jax {jax.__version__}"
    if architecture.of_this_machine() is None:
        oldest = architecture.OLDEST.name
        return f"an NVIDIA GPU of {oldest} or later, not {jax.devices()[0].device_kind}"
    return None


def model_unsupported_reason(footprint: Footprint) -> str | None:
    """What the Pallas kernels need that the model's sizes or weight formats lack, if anything."""
    config = footprint.config
    if config.is_recurrent and (config.key_dim, config.value_dim) != (128, 128):
        return f"DeltaNet heads of 128 x 128, not {config.value_dim} x {config.key_dim}"
    if config.head_dim % 64 or config.head_dim > 256:
        return f"a head_dim that is a multiple of 64, up to 256, not {config.head_dim}"
    for path, weight in footprint.weights.items():
        is_matrix = len(weight.shape) > 1 and "conv1d" not in path
        if is_matrix and (reason := pallas_weights.unsupported_reason(path, weight)):
            return reason
    return None


def require_kernels_fit_drafter(kernels: Kernels, footprint: Footprint) -> None:
    """Falling back for a drafter's sake would change how the target model rounds."""
    drafter = footprint.drafting.block_drafter
    if not (kernels.pallas and drafter):
        return
    reasons = []
    if drafter.cache_shape and (drafter.cache_shape[2] % 64 or drafter.cache_shape[2] > 256):
        reasons.append(f"heads of 64, 128, 192 or 256, not {drafter.cache_shape[2]}")
    for name, weight in drafter.params.items() if footprint.drafting.source else ():
        if len(weight.shape) == 2 and name.endswith(".weight"):
            reasons.append(pallas_weights.unsupported_reason(name, weight) or "")
    if reason := next(filter(None, reasons), None):
        raise InputError(f"to run the drafter, the Pallas kernels need {reason}")


def vetted(kernels: Kernels, recipes: Iterable[Recipe], *, promise: bool = True) -> Kernels:
    """Run the cases. An operation whose kernel fails one goes to XLA, if the `promise` allows."""
    for recipe in recipes:
        case = recipe()
        operation = case.operation
        if operation in kernels.pallas and (fault := check(case, kernels, _START_UP_RUNS).fault):
            cause = f"the {operation} kernel {fault} (`mtp-jax doctor` has details)"
            _fall_back(cause, breaks_promise=promise and operation not in _INVARIANT_IN_XLA)
            failed = {operation, _SHARING_KERNELS.get(operation, operation)}
            kernels = replace(kernels, pallas=kernels.pallas - failed)
    return kernels
