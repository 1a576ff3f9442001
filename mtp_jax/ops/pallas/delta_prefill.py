"""The delta rule for prefill as two kernels; the maths is in `delta_chunk`.

The first solves each block's triangular system, all blocks at once. The second takes 64 rows of a
head's memory through a prompt's blocks, in shared memory. It works on transposes, so that whatever
depends on the memory is a left operand, which the tensor cores take from registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Float32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.delta_chunk import DeltaBlocks, DeltaInputs
from mtp_jax.ops.dense import bfloat16_terms, no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ACROSS, DOWN, ROWS, Ref, by_column, by_row, load, plgpu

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
    qk = qk.reshape(-1, BLOCK, key_dim)  # Flat, since TMA takes only so many axes.
    beta = inputs.beta.swapaxes(1, 2)
    faded = _running_sum(inputs.log_decay.swapaxes(1, 2))
    solved = _solve(qk, beta, faded, blocks.lengths, terms, interpret)

    # A prompt's first block in this call has a program, which takes the prompt's other blocks too.
    index = jnp.arange(count)
    live = blocks.lengths > 0
    same = (blocks.slots[:, None] == blocks.slots) & live
    leads = live & ~(same & (index < index[:, None])).any(1)
    runs = {"count": same.sum(1) * leads, "blocks": jnp.argsort(~same, axis=1, stable=True)}
    product = partial(mosaic.product, interpret=interpret, staged=numerics.exact)

    def delta_carry(
        blocks: DeltaBlocks, runs: dict[str, Ref], qk: Ref, solved: Ref, *refs: Ref
    ) -> None:
        v, beta, faded, recurrent_state, out = refs
        lead = lax.axis_index("block")
        head = lax.axis_index("head")
        part = pl.ds(lax.axis_index("part") * ROWS, ROWS)

        def each_strip(work: Callable[[Any, Any], Any], start: Any = None) -> Any:
            """A strip of the keys' width at a time, to stay within the registers."""
            return lax.fori_loop(
                0, key_dim // BLOCK, lambda at, carry: work(pl.ds(at * BLOCK, BLOCK), carry), start
            )

        def one_block(held: Ref, step: tuple[Array], qk: Ref, solved: Ref) -> None:
            block = runs["blocks"][lead, step[0]]
            q, k = _pair(qk)
            unmix, attend = _pair(solved)
            so_far = faded.at[block, head]
            whole = faded[block, head, BLOCK - 1]

            def recalled_by(probes: list[Ref]) -> Array:
                def add(strip: Any, found: Array) -> Array:
                    right = [term.at[:, strip] for term in probes]
                    left = mosaic.operand(held.at[:, strip], terms)
                    return found + product(left, right, transposed=True)

                found = each_strip(add, mosaic.filled(_SQUARE, 0))
                return found * by_column(jnp.exp(load(so_far, ACROSS)), _SQUARE)

            answer = out.at[block, head, part]
            answer[...] = recalled_by(q)  # It waits there, since the registers are full.
            recalled = recalled_by(k)
            errors = load(v.at[block, head, part]) - recalled
            errors *= by_column(load(beta.at[block, head], ACROSS), _SQUARE)
            updates = product(mosaic.split(errors, terms), unmix, transposed=True)
            within = product(mosaic.split(updates, terms), attend, transposed=True)
            answer[...] = load(answer) + within
            until_end = by_column(jnp.exp(whole - load(so_far, ACROSS)), _SQUARE)
            lasting = mosaic.split(updates * until_end, terms)

            def write(strip: Any, _: None) -> None:
                written = product(lasting, [term.at[:, strip] for term in k], transposed=False)
                held[:, strip] = jnp.exp(whole) * mosaic.read(held.at[:, strip]) + written

            each_strip(write)

            def save(strip: Any, _: None) -> None:
                recurrent_state[blocks.snapshots[block], head, part, strip] = mosaic.read(
                    held.at[:, strip]
                )

            pl.when(blocks.snapshots[block] > 0)(lambda: each_strip(save))

        def of_head(ref: Ref, sharing: int) -> object:
            return mosaic.streamed(
                ref,
                (2 * terms, *ref.shape[1:]),
                lambda i: (lax.div(runs["blocks"][lead, i] * heads + head, sharing), 0, 0),
            )

        def run(held: Ref) -> None:
            stored = recurrent_state.at[blocks.slots[lead], head, part]
            held[...] = lax.cond(
                blocks.starts[lead] > 0, lambda: load(stored), lambda: mosaic.filled(held.shape, 0)
            )
            plgpu.emit_pipeline(
                partial(one_block, held),
                grid=(runs["count"][lead],),
                in_specs=[of_head(qk, group), of_head(solved, 1)],
                max_concurrent_steps=1 if numerics.exact else 2,
            )(qk, solved)
            stored[...] = mosaic.read(held)

        @pl.when(runs["count"][lead] > 0)
        def _() -> None:
            pl.run_scoped(run, mosaic.shared((ROWS, key_dim), jnp.float32))

    in_place = jax.new_ref(recurrent_state)
    out = mosaic.launch(
        delta_carry,
        mosaic.floats(count, heads, value_dim, BLOCK),
        {"block": count, "head": heads, "part": value_dim // ROWS},
        interpret=interpret,
    )(blocks, runs, qk, solved, inputs.v.transpose(0, 2, 3, 1), beta, faded, in_place)
    return jax.freeze(in_place), out.transpose(0, 3, 1, 2)


def _pair(ref: Ref) -> tuple[list[Ref], list[Ref]]:
    """The terms of two matrices, from one array."""
    terms = mosaic.planes(ref)
    return terms[: len(terms) // 2], terms[len(terms) // 2 :]


def _running_sum(x: Float32[Array, "*rows L"]) -> Float32[Array, "*rows L"]:
    """By doubling: `cumsum` would leave the order to the compiler."""
    x = no_fma(x)
    for bit in range((BLOCK - 1).bit_length()):
        x += jnp.pad(x[..., : -(1 << bit)], ((0, 0), (0, 0), (1 << bit, 0)))
    return x


def _solve(
    qk: BFloat16[Array, "N*Hk*2*terms L K"],
    beta: Float32[Array, "N Hv L"],
    faded: Float32[Array, "N Hv L"],
    lengths: Array,
    terms: int,
    interpret: bool,
) -> BFloat16[Array, "N*Hv*2*terms L L"]:
    """For each block and head: what turns errors into updates, and updates into outputs."""
    count, heads, _ = beta.shape
    group = count * heads * 2 * terms // len(qk)
    product = partial(mosaic.product, interpret=interpret)

    def times(a: Array, b: Array) -> Array:
        return product(mosaic.split(a, terms), mosaic.split(b, terms), transposed=False)

    def delta_solve(qk: Ref, beta: Ref, faded: Ref, again: Ref, lengths: Ref, out: Ref) -> None:
        block = lax.axis_index("block")
        head = lax.axis_index("head")
        index = block * heads + head

        def store(which: int, matrix: Array) -> None:
            for at, term in enumerate(mosaic.split(matrix, terms)):
                out[(2 * index + which) * terms + at] = term

        def run(own: Ref) -> None:
            mosaic.fetch(qk.at[pl.ds(lax.div(index, group) * 2 * terms, 2 * terms)], own)
            q, k = _pair(own)
            row = mosaic.indices(_SQUARE, 0)
            column = mosaic.indices(_SQUARE, 1)
            gap = by_row(load(faded.at[block, head], DOWN), _SQUARE)
            gap -= by_column(load(again.at[block, head], ACROSS), _SQUARE)
            between = jnp.where(row >= column, jnp.exp(gap), 0.0)
            store(1, between * product(q, k, transposed=True))
            mixing = by_row(load(beta.at[block, head], DOWN), _SQUARE) * between
            mixing *= product(k, k, transposed=True)

            def corners(size: Array | int) -> Array:
                apart = row ^ column
                return jnp.where((size <= apart) & (apart < 2 * size), mixing, 0.0)

            def join(bit: Array, inverse: Array) -> Array:
                return inverse - times(times(inverse, corners(lax.shift_left(1, bit))), inverse)

            pairs = jnp.where(row == column, mosaic.filled(_SQUARE, 1), -corners(1))
            store(0, lax.fori_loop(1, (BLOCK - 1).bit_length(), join, pairs))

        @pl.when(lengths[block] > 0)
        def _() -> None:
            pl.run_scoped(run, mosaic.shared((2 * terms, *qk.shape[1:]), qk.dtype))

    return mosaic.launch(
        delta_solve,
        jax.ShapeDtypeStruct((count * heads * 2 * terms, *_SQUARE), jnp.bfloat16),
        {"block": count, "head": heads},
        interpret=interpret,
    )(qk, beta, faded, faded, lengths)  # Twice, as Mosaic cannot load one place in two layouts.
