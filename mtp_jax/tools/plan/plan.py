"""What a model holds on given cards, and how fast it could decode there, from its config alone."""

from dataclasses import dataclass

from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.drafters.auto import Drafts, choices
from mtp_jax.engine.kernel_selection import model_unsupported_reason
from mtp_jax.engine.memory.capacity import Capacity, plan_capacity
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.tools.plan.cards import Card
from mtp_jax.tools.plan.compiled import Program, compile_program
from mtp_jax.tools.plan.deviceless import hopper_mesh


@dataclass(frozen=True)
class Ceiling:
    """The speed if a step cost only its memory traffic, over the whole batch."""

    batch: int
    k: int
    step_bytes: int
    tokens_per_step: float  # For each request.
    tokens_per_second: float


def capacity_on(card: Card, options: Options) -> Capacity:
    """Weights count as published: FP8 where the config says so, and otherwise BF16."""
    config = read_config(find_folder(options.model, weights=False), options.hf_overrides)
    formats = expected_formats(config, "bfloat16")
    footprint = Footprint(
        config, formats, options.dtype, options.tensor_parallel_size, options.drafting(config)
    )
    return plan_capacity(options, footprint, int(card.memory * options.gpu_memory_utilization))


def ceilings(
    capacity: Capacity, drafts: Drafts, context: int, acceptance: float, bandwidth: float
) -> list[Ceiling]:
    def ceiling(batch: int, k: int) -> Ceiling:
        moved = capacity.footprint.step_bytes(batch, k, context)
        tokens = sum(acceptance**depth for depth in range(k + 1))
        return Ceiling(batch, k, int(moved), tokens, batch * tokens * bandwidth / moved)

    ks = sorted({0, *choices(drafts)})
    return [ceiling(batch, k) for batch in sorted({1, capacity.slots}) for k in ks]


def kernels_on(card: Card, options: Options, capacity: Capacity) -> Kernels:
    """What the engine would choose there, if every kernel passed its check."""
    obstacle = model_unsupported_reason(capacity.footprint)
    if obstacle and options.kernels == "pallas":
        raise InputError(f"kernels='pallas' needs {obstacle}")
    wanted = options.kernels == "pallas" or (options.kernels == "auto" and card.hopper)
    return Kernels(OPERATIONS if wanted and not obstacle else frozenset(), gpu=True)


def compile_on(card: Card, options: Options, capacity: Capacity, name: str) -> Program:
    """The largest `prefill` or `decode`, or `score`, which makes a block's log-probabilities."""
    mesh = hopper_mesh(options.tensor_parallel_size, card.memory)
    return compile_program(
        name, capacity, kernels_on(card, options, capacity), mesh, options.most_drafts
    )
