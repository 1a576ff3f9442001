"""The experts for a few tokens, in two launches. Both have the grid (token, choice, part).

The shared expert is every token's last choice. No token is dispatched, so an expert that two tokens
choose is read twice, but at the same time, which lets the L2 cache serve the second read.

1. `choice_gate_up` normalises and routes its token, and multiplies it by its choice's gate and up
   projections. All the programs of a token find the same routing, and the first one stores it.
2. `choice_down` applies the gate, and multiplies by the down projection.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mtp_jax.ops import Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import MixtureWeights
from mtp_jax.ops.pallas import mosaic, routing
from mtp_jax.ops.pallas.mosaic import BY_CHANNEL, ROWS, Ref, load, load_strided
from mtp_jax.ops.pallas.multiply import Prepared, Span, multiply, put
from mtp_jax.ops.pallas.results import Target
from mtp_jax.ops.pallas.routing import Placement, Scored
from mtp_jax.ops.pallas.slabs import Slab
from mtp_jax.ops.pallas.tensor_cores import terms_of
from mtp_jax.ops.pallas.tuning import Tiling
from mtp_jax.ops.pallas.weights import KernelWeight, kernel_weight
from mtp_jax.ops.residual import ExpertOutputs
from mtp_jax.quant import Layered


def run_choices(
    scored: Scored,
    placement: Placement,
    weights: MixtureWeights,
    router: Router,
    eps: float,
    numerics: Numerics,
    tiling: Tiling,
    interpret: bool,
) -> ExpertOutputs:
    tokens, hidden = scored.stream.shape
    count = router.count
    experts, _, width = weights.down.shape
    shared_width = weights.shared_down.shape[1]
    terms = terms_of(numerics)

    def tops_of(part: Array) -> list[Array]:
        return [part * tiling.width + row for row in range(0, tiling.width, ROWS)]

    def choice_gate_up(
        scored: Scored, placement: Placement, norm: Layered, stacks: list[KernelWeight], *outs: Ref
    ) -> None:
        gate_up, *shared_gate_up = stacks
        routed, shared, chosen, places, routing_weights = outs
        token, choice, part = map(lax.axis_index, ("token", "choice", "part"))
        is_live = placement.live[token] > 0
        scale = mosaic.rms_scale(load_strided(scored.stream.at[token]), eps)
        ids, weigh = routing.choose(scored, placement, token, scale, experts, router)
        expert = sum(jnp.where(choice == at, one, 0) for at, one in enumerate(ids))

        def normalise(tile: Ref) -> None:
            x = load(scored.stream.at[pl.ds(token, 1)], BY_CHANNEL)
            put(tile, 0, x * scale * (1 + mosaic.for_each_token(mosaic.layer_of(norm), 1)))

        def run(slabs: list[Slab], target: Target) -> None:
            span = Span(min(slab.stack.step for slab in slabs))
            multiply(Prepared(terms, normalise), slabs, span, target, tiling, interpret)

        @pl.when((choice == 0) & (part == 0))
        def _() -> None:
            factors = weigh()
            for at, one in enumerate([*ids, jnp.where(is_live, 0, -1)]):
                chosen[token, at] = one
                places[token, at] = jnp.where(one >= 0, token * (count + 1) + at, -1)
                routing_weights[token, at] = factors[at]

        @pl.when((choice < count) & (expert >= 0) & (part * tiling.width < 2 * width))
        def _() -> None:
            matrix = gate_up.layer.value * experts + expert
            slabs = [Slab(gate_up, matrix, top) for top in tops_of(part)]
            run(slabs, Target(routed, token * count + choice, tops_of(part)))

        @pl.when((choice == count) & is_live & (part * ROWS < shared_width))
        def _() -> None:
            slabs = [Slab(stack, stack.layer.value, part * ROWS) for stack in shared_gate_up]
            run(slabs, Target(shared, token, [part * ROWS, shared_width + part * ROWS]))

    def choice_down(
        routed: Ref,
        shared: Ref,
        chosen: Ref,
        down: KernelWeight,
        shared_down: KernelWeight,
        out: Ref,
    ) -> None:
        token, choice, part = map(lax.axis_index, ("token", "choice", "part"))
        expert = chosen[token, choice]
        target = Target(out, token * (count + 1) + choice, tops_of(part))

        def run(gate_up: Ref, stack: KernelWeight, matrix: Array) -> None:
            x = Prepared(terms, partial(_activate, gate_up))
            slabs = [Slab(stack, matrix, top) for top in target.tops]
            multiply(x, slabs, Span(stack.step), target, tiling, interpret)

        @pl.when((choice < count) & (expert >= 0))
        def _() -> None:
            run(routed.at[token * count + choice], down, down.layer.value * experts + expert)

        @pl.when((choice == count) & (expert >= 0))
        def _() -> None:
            run(shared.at[token], shared_down, shared_down.layer.value)

    outputs = (
        mosaic.floats(tokens * count, 1, 2 * width),
        mosaic.floats(tokens, 1, 2 * shared_width),
        mosaic.integers(tokens, count + 1),
        mosaic.integers(tokens, count + 1),
        mosaic.floats(tokens, count + 1),
    )
    choices = {"token": tokens, "choice": count + 1}
    grid = choices | {"part": max(2 * width // tiling.width, shared_width // ROWS)}
    kernel = mosaic.launch(choice_gate_up, outputs, grid, interpret=interpret)
    stacks = [kernel_weight(matrix) for matrix in (weights.gate_up, *weights.shared_gate_up)]
    *inner, places, routing_weights = kernel(scored, placement, Layered.of(weights.norm), stacks)

    output = mosaic.floats(tokens * (count + 1), 1, hidden)
    grid = choices | {"part": hidden // tiling.width}
    kernel = mosaic.launch(choice_down, output, grid, interpret=interpret)
    rows = kernel(*inner, kernel_weight(weights.down), kernel_weight(weights.shared_down))
    return ExpertOutputs(rows[:, 0], places, routing_weights)


def _activate(gate_up: Ref, tile: Ref) -> None:
    width = tile.shape[2]
    gate = load(gate_up.at[:, :width], BY_CHANNEL)
    put(tile, 0, mosaic.silu(gate) * load(gate_up.at[:, width:], BY_CHANNEL))
