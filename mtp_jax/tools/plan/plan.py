"""Sizes an engine for a given GPU and bounds its decoding speed, from the model's config alone."""

import warnings
from dataclasses import dataclass

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.drafters.auto import Drafts
from mtp_jax.engine.kernel_selection import gpu_kernels, model_unsupported_reason
from mtp_jax.engine.memory.capacity import Capacity, plan_capacity
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.options import Options
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.pallas import tuning
from mtp_jax.ops.pallas.architecture import SM_90, Architecture
from mtp_jax.tools.plan.cards import Card
from mtp_jax.tools.plan.compiled import ProgramReport, compile_program
from mtp_jax.tools.plan.deviceless import gpu_mesh, lowering_for


@dataclass(frozen=True)
class Roofline:
    """The decoding speed of a whole batch if a step cost nothing but its memory traffic."""

    batch: int
    k: int
    step_bytes: int
    tokens_per_step: float  # For each request.
    tokens_per_second: float


def capacity_on(card: Card, options: Options) -> Capacity:
    """Size the engine as it would size itself on `card`, or raise `DoesNotFit`.

    The weights are assumed to be as published: quantized where the config says so, and otherwise
    bfloat16.
    """
    config = read_config(options.folder(weights=False), options.hf_overrides)
    config = options.with_kv_cache(options.with_expected_head(config), {})
    formats = expected_formats(config, "bfloat16")
    footprint = Footprint(
        config, formats, options.dtype, options.tensor_parallel_size, options.drafting(config)
    )
    return plan_capacity(options, footprint, int(card.memory * options.gpu_memory_utilization))


def rooflines(
    capacity: Capacity, drafts: Drafts, context: int, acceptance: float, bandwidth: float
) -> list[Roofline]:
    """Return the rooflines of one request and of a full batch, with and without drafts."""

    def roofline(batch: int, k: int) -> Roofline:
        step_bytes = capacity.footprint.step_bytes(batch, k, context)
        tokens_per_step = sum(acceptance**depth for depth in range(k + 1))
        tokens_per_second = batch * tokens_per_step * bandwidth / step_bytes
        return Roofline(batch, k, int(step_bytes), tokens_per_step, tokens_per_second)

    batch_sizes = sorted({1, capacity.slots})
    ks = sorted({0, *capacity.footprint.choices(drafts)})
    return [roofline(batch, k) for batch in batch_sizes for k in ks]


def kernels_on(card: Card, options: Options, capacity: Capacity) -> Kernels:
    """Return what the engine would choose on `card`, if every kernel passed its start-up check.

    Where `auto` would refuse the model, the plan is for the XLA backend.
    """
    wanted = options.kernels
    if wanted == "auto" and card.architecture is None:
        wanted = "xla"
    if wanted == "auto" and (reason := model_unsupported_reason(capacity.footprint)):
        message = f"this model generates only with --kernels xla, as the kernels need {reason}"
        warnings.warn(message, stacklevel=2)
        wanted = "xla"
    return gpu_kernels(wanted, capacity.footprint, machine_reason=None)


def architecture_of(card: Card) -> Architecture:
    """A card that is known only by its size counts as a Hopper."""
    return card.architecture or SM_90


def compile_on(card: Card, options: Options, capacity: Capacity, name: str) -> ProgramReport:
    """Compile the program `name` for `card`, at the largest size that the engine would run."""
    architecture = architecture_of(card)
    mesh = gpu_mesh(options.tensor_parallel_size, card.memory, architecture)
    kernels = kernels_on(card, options, capacity)
    with lowering_for(architecture), tuning.overriding(card=card.name):
        return compile_program(
            name, capacity, kernels, mesh, capacity.footprint.most_drafts(options.drafts)
        )
