"""The chunked gated delta rule for prefill, as two kernels. `ops.delta_chunk` has the maths.

1. `delta_solve` does the work that needs no recurrent state, chiefly inverting each block's
   triangular system. Its grid is (block, value head).
2. `delta_carry` carries 64 rows of a head's state through a prompt's blocks, in shared memory. Its
   grid is (block, value head, 64 rows), but only a prompt's first block in the call does any work.
   It computes on transposes, so that whatever depends on the state is a left operand, which the
   tensor cores can take from registers.

Blocks start at multiples of 64 in their prompt, every matmul has one fixed shape, and the state
stays in float32 between blocks. So it does not matter how a prompt is divided among calls, or what
else is in them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.delta_prefill import DeltaBlocks
from mtp_jax.ops.delta_rule import DeltaInputs
from mtp_jax.ops.dense import bfloat16_terms, no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import PER_COLUMN, PER_ROW, ROWS, Ref, by_column, by_row, load, plgpu

_SQUARE = BLOCK, BLOCK


@jit("numerics", "interpret")
def delta_prefill(
    recurrent_state: Float32[Array, "S Hv V K"],
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
    numerics: Numerics,
    *,
    interpret: bool,
) -> tuple[Float32[Array, "S Hv V K"], Float32[Array, "N L Hv V"]]:
    inputs = blocks.masked(inputs)
    terms = 3 if numerics.exact else 2
    count, _, heads, value_dim = inputs.v.shape
    key_dim = recurrent_state.shape[-1]
    group = heads // inputs.k.shape[2]
    qk = bfloat16_terms(jnp.stack([inputs.q, inputs.k]), terms).transpose(2, 4, 1, 0, 3, 5)
    qk = qk.reshape(-1, BLOCK, key_dim)  # TMA supports only a few axes.
    beta = inputs.beta.swapaxes(1, 2)
    log_decay_sum = _running_sum(inputs.log_decay.swapaxes(1, 2))
    solved = _solve(qk, beta, log_decay_sum, blocks.lengths, terms, interpret)

    # A prompt's first block in this call leads: its programs run all of the prompt's blocks.
    index = jnp.arange(count)
    live = blocks.lengths > 0
    same_prompt = (blocks.slots[:, None] == blocks.slots) & live
    leads = live & ~(same_prompt & (index < index[:, None])).any(1)
    runs = {
        "count": same_prompt.sum(1) * leads,  # The number of blocks that each block leads.
        "blocks": jnp.argsort(~same_prompt, axis=1, stable=True),  # Those blocks, in order.
    }
    product = partial(mosaic.product, interpret=interpret, staged=numerics.exact)

    def delta_carry(
        blocks: DeltaBlocks, runs: dict[str, Ref], qk: Ref, solved: Ref, *refs: Ref
    ) -> None:
        v, beta, log_decay_sum, recurrent_state, out = refs
        lead = lax.axis_index("block")
        head = lax.axis_index("head")
        part = pl.ds(lax.axis_index("part") * ROWS, ROWS)

        def each_strip(work: Callable[[Any, Any], Any], start: Any = None) -> Any:
            """Loop over the keys' width in strips of 64, since all of it would spill registers."""
            return lax.fori_loop(
                0, key_dim // BLOCK, lambda at, carry: work(pl.ds(at * BLOCK, BLOCK), carry), start
            )

        def one_block(state: Ref, step: tuple[Array], qk: Ref, solved: Ref) -> None:
            block = runs["blocks"][lead, step[0]]
            q, k = _two_matrices(qk)
            inverse, scores = _two_matrices(solved)
            running_log_decay = log_decay_sum.at[block, head]
            block_log_decay = log_decay_sum[block, head, BLOCK - 1]

            def read_state(vectors: list[Ref]) -> Array:
                def add(strip: Any, total: Array) -> Array:
                    right = [term.at[:, strip] for term in vectors]
                    left = mosaic.operand(state.at[:, strip], terms)
                    return total + product(left, right, transposed=True)

                total = each_strip(add, mosaic.filled(_SQUARE, 0))
                return total * by_column(jnp.exp(load(running_log_decay, PER_COLUMN)), _SQUARE)

            output = out.at[block, head, part]
            output[...] = read_state(q)  # It waits in memory, as the registers are full.
            predicted = read_state(k)
            errors = load(v.at[block, head, part]) - predicted
            errors *= by_column(load(beta.at[block, head], PER_COLUMN), _SQUARE)
            updates = product(mosaic.split(errors, terms), inverse, transposed=True)
            within = product(mosaic.split(updates, terms), scores, transposed=True)
            output[...] = load(output) + within
            decay_to_end = by_column(
                jnp.exp(block_log_decay - load(running_log_decay, PER_COLUMN)), _SQUARE
            )
            decayed_updates = mosaic.split(updates * decay_to_end, terms)

            def write(strip: Any, _: None) -> None:
                written = product(
                    decayed_updates, [term.at[:, strip] for term in k], transposed=False
                )
                state[:, strip] = (
                    jnp.exp(block_log_decay) * mosaic.load_tile(state.at[:, strip]) + written
                )

            each_strip(write)

            def save(strip: Any, _: None) -> None:
                saved = mosaic.load_tile(state.at[:, strip])
                recurrent_state[blocks.snapshots[block], head, part, strip] = saved

            @pl.when(blocks.snapshots[block] > 0)
            def _() -> None:
                each_strip(save)

        def head_block(ref: Ref, sharing: int) -> object:
            """Stream this head's two matrices, which `sharing` value heads have in common."""
            return mosaic.streamed(
                ref,
                (2 * terms, *ref.shape[1:]),
                lambda i: (lax.div(runs["blocks"][lead, i] * heads + head, sharing), 0, 0),
            )

        def run(state: Ref) -> None:
            stored = recurrent_state.at[blocks.slots[lead], head, part]
            state[...] = lax.cond(
                blocks.starts[lead] > 0, lambda: load(stored), lambda: mosaic.filled(state.shape, 0)
            )
            plgpu.emit_pipeline(
                partial(one_block, state),
                grid=(runs["count"][lead],),
                in_specs=[head_block(qk, group), head_block(solved, 1)],
                max_concurrent_steps=1 if numerics.exact else 2,
            )(qk, solved)
            stored[...] = mosaic.load_tile(state)

        @pl.when(runs["count"][lead] > 0)
        def _() -> None:
            pl.run_scoped(run, mosaic.shared((ROWS, key_dim), jnp.float32))

    in_place = jax.new_ref(recurrent_state)
    output = mosaic.floats(count, heads, value_dim, BLOCK)
    grid = {"block": count, "head": heads, "part": value_dim // ROWS}
    kernel = mosaic.launch(delta_carry, output, grid, interpret=interpret)
    v = inputs.v.transpose(0, 2, 3, 1)
    out = kernel(blocks, runs, qk, solved, v, beta, log_decay_sum, in_place)
    return jax.freeze(in_place), out.transpose(0, 3, 1, 2)


def _two_matrices(ref: Ref) -> tuple[list[Ref], list[Ref]]:
    """Return the terms of the two matrices that are stacked in `ref`."""
    terms = mosaic.planes(ref)
    return terms[: len(terms) // 2], terms[len(terms) // 2 :]


def _running_sum(x: Float32[Array, "*rows L"]) -> Float32[Array, "*rows L"]:
    """Compute a prefix sum by doubling, because `cumsum` would leave the order to the compiler."""
    x = no_fma(x)
    for bit in range((BLOCK - 1).bit_length()):
        x += jnp.pad(x[..., : -(1 << bit)], ((0, 0), (0, 0), (1 << bit, 0)))
    return x


def _solve(
    qk: BFloat16[Array, "stacked L K"],
    beta: Float32[Array, "N Hv L"],
    log_decay_sum: Float32[Array, "N Hv L"],
    lengths: Int32[Array, " N"],
    terms: int,
    interpret: bool,
) -> BFloat16[Array, "solved L L"]:
    """Return two matrices for each block and head: the system's inverse, and the causal scores.

    The inverse turns prediction errors into updates, and the scores turn updates into outputs. `qk`
    is [N, Hk, 2, terms] and the result [N, Hv, 2, terms], each flattened to one leading axis.
    """
    count, heads, _ = beta.shape
    group = count * heads * 2 * terms // len(qk)
    product = partial(mosaic.product, interpret=interpret)

    def times(a: Array, b: Array) -> Array:
        return product(mosaic.split(a, terms), mosaic.split(b, terms), transposed=False)

    def delta_solve(
        qk: Ref, beta: Ref, log_decay_sum: Ref, same_sum: Ref, lengths: Ref, out: Ref
    ) -> None:
        block = lax.axis_index("block")
        head = lax.axis_index("head")
        index = block * heads + head

        def store(which: int, matrix: Array) -> None:
            for at, term in enumerate(mosaic.split(matrix, terms)):
                out[(2 * index + which) * terms + at] = term

        def run(qk_tile: Ref) -> None:
            mosaic.fetch(qk.at[pl.ds(lax.div(index, group) * 2 * terms, 2 * terms)], qk_tile)
            q, k = _two_matrices(qk_tile)
            row = mosaic.indices(_SQUARE, 0)
            column = mosaic.indices(_SQUARE, 1)
            gap = by_row(load(log_decay_sum.at[block, head], PER_ROW), _SQUARE)
            gap -= by_column(load(same_sum.at[block, head], PER_COLUMN), _SQUARE)
            decay_between = jnp.where(row >= column, jnp.exp(gap), 0.0)
            store(1, decay_between * product(q, k, transposed=True))
            system = by_row(load(beta.at[block, head], PER_ROW), _SQUARE) * decay_between
            system *= product(k, k, transposed=True)

            # The inverse is built up by doubling, as in `delta_chunk._unit_lower_inverse`.
            def corners(size: Array | int) -> Array:
                apart = row ^ column
                return jnp.where((size <= apart) & (apart < 2 * size), system, 0.0)

            def merge(bit: Array, inverse: Array) -> Array:
                return inverse - times(times(inverse, corners(lax.shift_left(1, bit))), inverse)

            two_by_two = jnp.where(row == column, mosaic.filled(_SQUARE, 1), -corners(1))
            store(0, lax.fori_loop(1, (BLOCK - 1).bit_length(), merge, two_by_two))

        @pl.when(lengths[block] > 0)
        def _() -> None:
            pl.run_scoped(run, mosaic.shared((2 * terms, *qk.shape[1:]), qk.dtype))

    output = jax.ShapeDtypeStruct((count * heads * 2 * terms, *_SQUARE), jnp.bfloat16)
    kernel = mosaic.launch(
        delta_solve, output, {"block": count, "head": heads}, interpret=interpret
    )
    # The sums are passed twice, because Mosaic cannot load from one reference in two layouts.
    return kernel(qk, beta, log_decay_sum, log_decay_sum, lengths)
