"""The experts for many tokens, which are grouped into tiles of one expert each.

1. `route` normalises a token, and finds its experts and their routing weights. Its grid is (token).
2. `dispatch.py` copies each token into a tile of each expert it chose. With too many
   choices, XLA does this.
3. `expert_matmul` multiplies the tiles by their experts, and is launched once for the gate and up
   projections and once for the down projection. Its grid is (tile, part of the outputs). The first
   tiles are those of the shared expert.

The batch decides which tile a token lands in, and in which row, but a row of a matmul has the same
bits wherever it lies. A token's outputs are then combined in the order of its choices.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Bool, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import bfloat16_terms
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import MixtureWeights
from mtp_jax.ops.pallas import matmul, mosaic, pipeline, routing, tuning
from mtp_jax.ops.pallas.dispatch import MAX_DISPATCHED, dispatch
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, THREADS, Ref, load_strided
from mtp_jax.ops.pallas.multiply import (
    Span,
    Streamed,
    fitted,
    multiply,
)
from mtp_jax.ops.pallas.results import Target
from mtp_jax.ops.pallas.routing import Placement, Scored
from mtp_jax.ops.pallas.slabs import Slab
from mtp_jax.ops.pallas.tensor_cores import terms_of
from mtp_jax.ops.pallas.tuning import Tiling
from mtp_jax.ops.pallas.weights import kernel_weight
from mtp_jax.ops.residual import ExpertOutputs, LazyResidual, SplitK
from mtp_jax.ops.tiles import Tiles
from mtp_jax.quant import Layered, Matrix


class _Work(NamedTuple):
    """Tiles of tokens, and the weights by which they are multiplied."""

    x: BFloat16[Array, "terms rows n"]
    matrices: Sequence[Any]  # One matrix, or a gate and the matrix that it gates.
    experts: Int32[Array, " tiles"] | None = None  # Each tile's, or -1. The shared one has none.


@jit("numerics", "interpret")
def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    numerics: Numerics,
    *,
    interpret: bool,
) -> Float32[Array, "T H"]:
    tiling = fitted(_tiling(chosen.size, down.shape), (gate_up, down), numerics, interpret)
    tiles = Tiles.of(chosen, live, down.shape[0], tiling.tokens)
    work = _Work(_terms(x, numerics)[:, tiles.tokens.ravel()], [gate_up], tiles.experts)
    (results,) = _run_experts([work], [down], tiling, numerics, interpret)
    return ExpertOutputs(results, tiles.places, routing_weights).materialize()


def _tiling(choices: int, shape: tuple[int, ...]) -> Tiling:
    """`shape` is (the experts of all devices, the hidden size, an expert's width)."""
    return tuning.required_tiling("experts", choices / shape[0], shape)


def run_tiles(
    scored: Scored,
    placement: Placement,
    weights: MixtureWeights,
    router: Router,
    eps: float,
    numerics: Numerics,
    interpret: bool,
) -> LazyResidual:
    x, chosen, routing_weights, shared_scale = _route(
        scored, placement, weights, router, eps, numerics, interpret
    )
    terms = _terms(x, numerics)
    choices = routing_weights.size
    shape = weights.router.shape[0], *weights.down.shape[1:]
    tiling = fitted(_tiling(choices, shape), weights, numerics, interpret)
    if choices <= MAX_DISPATCHED:
        sizes = router.count, weights.down.shape[0], tiling.tokens
        dispatched, experts, places = dispatch(terms, chosen, *sizes, interpret)
    else:
        chosen = chosen[:choices].reshape(routing_weights.shape)
        tiles = Tiles.of(chosen, chosen >= 0, weights.down.shape[0], tiling.tokens)
        dispatched = terms[:, tiles.tokens.ravel()]
        experts = tiles.experts
        places = tiles.places
    work = [
        _Work(_terms(matmul.pad_tokens(x, tiling), numerics), weights.shared_gate_up),
        _Work(dispatched, [weights.gate_up], experts),
    ]
    downs = weights.shared_down, weights.down
    shared, routed = _run_experts(work, downs, tiling, numerics, interpret)
    return LazyResidual(
        (
            ExpertOutputs(routed, places, routing_weights),
            SplitK(shared[None, : len(x)], shared_scale),
        )
    )


def _terms(x: Float32[Array, "T n"], numerics: Numerics) -> BFloat16[Array, "terms T n"]:
    return bfloat16_terms(x, terms_of(numerics))


def _route(
    scored: Scored,
    placement: Placement,
    weights: MixtureWeights,
    router: Router,
    eps: float,
    numerics: Numerics,
    interpret: bool,
) -> tuple[
    Float32[Array, "T H"], Int32[Array, " choices"], Float32[Array, "T R"], Float32[Array, "T 1"]
]:
    """Return the norm, the chosen experts, their routing weights, and that of the shared expert.

    The chosen experts are flattened and padded.
    """
    tokens, hidden = scored.stream.shape
    count = router.count
    local_experts = weights.down.shape[0]

    def route(scored: Scored, placement: Placement, norm: Layered, *outs: Ref) -> None:
        normed, chosen, routing_weights, shared_scale = outs
        token = lax.axis_index("token")
        x = load_strided(scored.stream.at[token])
        scale = mosaic.rms_scale(x, eps)
        gain = 1 + load_strided(mosaic.layer_of(norm))
        normed[token] = (x * scale * gain).astype(normed.dtype)
        ids, weigh = routing.choose(scored, placement, token, scale, local_experts, router)
        factors = weigh()
        for choice, expert in enumerate(ids):
            chosen[token * count + choice] = expert
            routing_weights[token, choice] = factors[choice]
        shared_scale[token, 0] = factors[count]

    outputs = (
        mosaic.floats(tokens, hidden, narrow=not numerics.exact),
        mosaic.integers(pl.cdiv(tokens * count, THREADS) * THREADS),
        mosaic.floats(tokens, count),
        mosaic.floats(tokens, 1),
    )
    kernel = mosaic.launch(route, outputs, {"token": tokens}, interpret=interpret)
    normed, chosen, routing_weights, shared = kernel(scored, placement, Layered.of(weights.norm))
    return normed.astype(jnp.float32), chosen, routing_weights, shared


def _run_experts(
    work: Sequence[_Work],
    downs: Sequence[Matrix],
    tiling: Tiling,
    numerics: Numerics,
    interpret: bool,
) -> list[Float32[Array, "_rows H"]]:
    """Run each tile through its expert's MLP. `work` has the gate and up projections."""
    widths = [down.shape[-1] for down in downs]
    inner = _multiply(work, widths, tiling, gated=True, numerics=numerics, interpret=interpret)
    work = [
        _Work(_terms(x, numerics), [down], one.experts)
        for x, down, one in zip(inner, downs, work, strict=True)
    ]
    widths = [down.shape[-2] for down in downs]
    return _multiply(work, widths, tiling, gated=False, numerics=numerics, interpret=interpret)


def _multiply(
    work: Sequence[_Work],
    widths: Sequence[int],
    tiling: Tiling,
    gated: bool,
    numerics: Numerics,
    interpret: bool,
) -> list[Float32[Array, "_rows _m"]]:
    """If a single matrix is `gated`, the first half of its rows gates the second."""
    part_width = ROWS if gated else tiling.width
    tile_counts = [pl.cdiv(one.x.shape[1], tiling.tokens) for one in work]
    expert_counts = [one.matrices[0].shape[0] for one in work]

    def expert_matmul(work: Sequence[_Work], *outs: Ref) -> None:
        top = lax.axis_index("part") * part_width
        tops = [top + row for row in range(0, part_width, ROWS)]

        def run(index: int, tile: Array) -> None:
            x, stacks, experts = work[index]
            expert = 0 if experts is None else experts[tile]
            per_layer = 1 if experts is None else expert_counts[index]
            rows = [top, top + widths[index]] if gated and len(stacks) == 1 else tops
            slabs = [
                Slab(stack, stack.layer.value * per_layer + expert, row)
                for stack in stacks
                for row in rows
            ]

            @pl.when((expert >= 0) & (top < widths[index]))
            def _() -> None:
                span = Span(min(stack.step for stack in stacks))
                target = Target(outs[index], 0, tops)
                multiply(Streamed(x, tile), slabs, span, target, tiling, interpret)

        for index, count in enumerate(tile_counts):
            tile = lax.axis_index("tile") - sum(tile_counts[:index])
            pl.when((tile >= 0) & (tile < count))(partial(run, index, tile))

    narrow = gated and not numerics.exact
    outputs = [
        mosaic.floats(1, one.x.shape[1], width, narrow=narrow)
        for one, width in zip(work, widths, strict=True)
    ]
    # The parts of a tile run side by side, so that its tokens come from memory once.
    grid = {"tile": sum(tile_counts), "part": pl.cdiv(max(widths), part_width)}
    threads = pipeline.threads_for(tiling)
    kernel = mosaic.launch(expert_matmul, outputs, grid, interpret=interpret, threads=threads)
    outs = kernel([one._replace(matrices=list(map(kernel_weight, one.matrices))) for one in work])
    return [out[0].astype(jnp.float32) for out in outs]
