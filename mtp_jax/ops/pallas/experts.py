"""The kernels of a mixture of experts.

1. `route` finds the top-k experts and their routing weights. Its grid is (token).
2. `dispatch` copies each token into a tile of each expert it chose. Its grid is (token, choice).
3. `expert_matmul` multiplies the tiles by their experts, and is launched once for the gate and up
   projections and once for the down projection. Its grid is (tile, 64 outputs).

With many tokens the tiles are taller, and XLA dispatches. The batch decides which tile a token
lands in, and in which row, but a row of a matmul has the same bits wherever it lies. A token's
outputs are then combined in the order of its choices, so the result is batch-invariant.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Bool, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import bfloat16_terms, no_fma
from mtp_jax.ops.experts import Router
from mtp_jax.ops.pallas import matmul, mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, THREADS, Ref, load_strided
from mtp_jax.ops.pallas.weights import KernelWeight, kernel_weight
from mtp_jax.ops.residual import ExpertOutputs, LazyResidual
from mtp_jax.ops.tiles import MIN_HEIGHT, Tiles, tile_height
from mtp_jax.quant import Matrix

# `dispatch` reserves a whole tile for each choice. With more choices than this, XLA packs them.
_MAX_DISPATCHED = 1024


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
    tiles = Tiles.of(chosen, live, down.shape[0], tile_height(chosen.size, down.shape[0]))
    dispatched = _terms(x[tiles.tokens.ravel()], numerics)
    results = _run_experts(dispatched, tiles.experts, gate_up, down, numerics, interpret)
    return ExpertOutputs(results, tiles.places, routing_weights).materialize()


@jit("router", "numerics", "interpret")
def mixture(
    x: Float32[Array, "T H"],
    scores: Float32[Array, "T E"],
    live: Bool[Array, " T"],
    first: Int32[Array, ""],
    gate_up: Matrix,
    down: Matrix,
    router: Router,
    numerics: Numerics,
    *,
    interpret: bool,
) -> LazyResidual:
    chosen, routing_weights = _route(scores, live, first, down.shape[0], router, interpret)
    terms = _terms(x, numerics)
    choices = routing_weights.size
    height = tile_height(choices, scores.shape[1])
    if height == MIN_HEIGHT and choices <= _MAX_DISPATCHED and x.shape[1] % THREADS == 0:
        dispatched, experts, places = _dispatch(terms, chosen, router.count, interpret)
    else:
        chosen = chosen[:choices].reshape(routing_weights.shape)
        tiles = Tiles.of(chosen, chosen >= 0, down.shape[0], height)
        dispatched = terms[:, tiles.tokens.ravel()]
        experts = tiles.experts
        places = tiles.places
    results = _run_experts(dispatched, experts, gate_up, down, numerics, interpret)
    return LazyResidual((ExpertOutputs(results, places, routing_weights),))


def _terms(x: Float32[Array, "T n"], numerics: Numerics) -> BFloat16[Array, "terms T n"]:
    return bfloat16_terms(x, 3 if numerics.exact else 1)


def _route(
    scores: Float32[Array, "T E"],
    live: Bool[Array, " T"],
    first: Int32[Array, ""],
    local_experts: int,
    router: Router,
    interpret: bool,
) -> tuple[Int32[Array, " padded"], Float32[Array, "T R"]]:
    """Return the chosen experts, flattened and padded, and their routing weights.

    An expert is given by its index among this device's. It is -1 if another device holds it, or if
    the token is padding.
    """
    tokens, experts = scores.shape
    count = router.count

    def route(scores: Ref, live: Ref, first: Ref, chosen: Ref, routing_weights: Ref) -> None:
        token = lax.axis_index("token")
        all_scores = load_strided(scores.at[token])
        ids = mosaic.strided_iota(len(all_scores))
        remaining = all_scores
        top_scores = []
        for choice in range(count):
            best = remaining.max()
            top_scores.append(best)
            expert = jnp.where(remaining == best, ids, experts - 1).min()  # In range even for NaN.
            remaining = jnp.where(ids == expert, -jnp.inf, remaining)
            local_id = expert - first[0]
            is_local = (live[token] > 0) & (local_id >= 0) & (local_id < local_experts)
            chosen[token * count + choice] = jnp.where(is_local, local_id, -1)
        weights = [no_fma(jnp.exp(score - top_scores[0])) for score in top_scores]
        if router.renormalise:
            total = sum(weights)
        else:
            total = no_fma(jnp.exp(all_scores - top_scores[0])).sum()
        for choice, weight in enumerate(weights):
            routing_weights[token, choice] = weight / total

    padded_choices = pl.cdiv(tokens * count, THREADS) * THREADS
    outputs = mosaic.integers(padded_choices), mosaic.floats(tokens, count)
    scores = jnp.pad(scores, ((0, 0), (0, -experts % THREADS)), constant_values=-jnp.inf)
    kernel = mosaic.launch(route, outputs, {"token": tokens}, interpret=interpret)
    return kernel(scores, live.astype(jnp.int32), first[None])


def _dispatch(
    x: BFloat16[Array, "terms T H"], chosen: Int32[Array, " padded"], count: int, interpret: bool
) -> tuple[BFloat16[Array, "terms rows H"], Int32[Array, " tiles"], Int32[Array, "T R"]]:
    """Return the rows of all tiles, each tile's expert or -1, and each choice's row or -1.

    There is one tile for each choice, so that the programs need not communicate. A program owns the
    tile whose index its choice would have if all were sorted by expert. Every eighth choice of an
    expert uses its own tile, and the next seven join it there and mark their own as unused.
    """
    terms, tokens, width = x.shape
    tiles = tokens * count
    grid = {"token": tokens, "choice": count}

    def dispatch(x: Ref, chosen: Ref, dispatched: Ref, experts: Ref, places: Ref) -> None:
        token, choice = map(lax.axis_index, grid)
        index = token * count + choice
        all_chosen = load_strided(chosen)
        expert = chosen[index]
        indices = mosaic.strided_iota(len(all_chosen))
        rank = ((all_chosen == expert) & (indices < index)).astype(jnp.int32).sum()
        tile = rank + ((all_chosen < expert) & (indices < tiles)).astype(jnp.int32).sum()
        row = lax.rem(rank, MIN_HEIGHT)
        place = (tile - row) * MIN_HEIGHT + row
        experts[tile] = jnp.where(row == 0, expert, -1)
        places[token, choice] = jnp.where(expert >= 0, place, -1)
        for term in range(terms):
            dispatched[term, place] = load_strided(x.at[term, token])

    dispatched = mosaic.floats(terms, tiles * MIN_HEIGHT, width, narrow=True)
    outputs = dispatched, mosaic.integers(tiles), mosaic.integers(tokens, count)
    kernel = mosaic.launch(dispatch, outputs, grid, interpret=interpret)
    return kernel(x, chosen)


def _run_experts(
    dispatched: BFloat16[Array, "terms rows H"],
    experts: Int32[Array, " tiles"],
    gate_up: Matrix,
    down: Matrix,
    numerics: Numerics,
    interpret: bool,
) -> Float32[Array, "rows H"]:
    """Run each tile through its expert's MLP."""
    rows = dispatched.shape[1]

    def project(x: Array, weight: Matrix, halves: int) -> Array:
        """With two `halves`, the first half of a matrix's rows gates the second."""
        stack = kernel_weight(weight)
        block = (rows // len(experts), stack.step)
        width = weight.shape[1] // halves

        def expert_matmul(x: Ref, stack: KernelWeight, experts: Ref, out: Ref) -> None:
            tile = lax.axis_index("tile")
            top = lax.axis_index("part") * ROWS
            expert = experts[tile]
            matrix = stack.layer.value * weight.shape[0] + expert
            own = [(stack, matrix, top + half * width) for half in range(halves)]

            @pl.when(expert >= 0)
            def _() -> None:
                matmul.store(matmul.multiply(x, tile, block, interpret, own), out, 0, tile, top)

        out = mosaic.floats(1, rows, width, narrow=halves > 1 and not numerics.exact)
        # The parts of a tile run side by side, so that its tokens come from memory once.
        grid = {"tile": len(experts), "part": width // ROWS}
        kernel = mosaic.launch(expert_matmul, out, grid, interpret=interpret)
        return kernel(x, stack, experts)[0].astype(jnp.float32)

    hidden = project(dispatched, gate_up, halves=2)
    return project(_terms(hidden, numerics), down, halves=1)
