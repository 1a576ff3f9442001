"""The DeltaNet's kernels for prefill. They give each token the bits that `delta_step` gives it.

1. `delta_inputs` does the convolution and the gates. Its grid is (block, vector).
2. `delta_scan` takes a prompt's tokens one at a time, with 32 rows of a head's state in registers.
   Its grid is (block, value head, 32 rows), but only a prompt's first block in the call does any
   work. The inputs of the next tokens are loaded meanwhile.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_rule import DeltaBlocks
from mtp_jax.ops.pallas import architecture, mosaic
from mtp_jax.ops.pallas import delta_rule as rule
from mtp_jax.ops.pallas.delta_rule import HEAD_DIM, PER_KEY, PER_VALUE, STATE
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import BY_CHANNEL, PER_ROW, Ref, load, plgpu
from mtp_jax.quant import LayerIndex

_ROWS = 32  # With so few rows to a program, one prompt of 32 heads fills the card.
_INTERPRETED_ROWS = HEAD_DIM  # The interpreter's time goes by the number of loads, not their size.
_STAGES = 2  # A block is loaded in halves, so that three programs fit in a multiprocessor.


@jit("interpret")
def delta_prefill(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    history: Float32[Array, "N history C"],
    gates: DeltaGates,
    x: Projections,
    *,
    interpret: bool,
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    gates = rule.stacked(gates)
    vectors, scalars = _inputs(blocks.lengths, history, gates, x, interpret)
    return _scan(recurrent_state, layer, blocks, vectors, scalars, interpret)


def _inputs(
    lengths: Int32[Array, " N"],
    history: Float32[Array, "N history C"],
    gates: DeltaGates,
    x: Projections,
    interpret: bool,
) -> tuple[Float32[Array, "N vectors L K"], Float32[Array, "N Hv 2 L"]]:
    """Return the queries, keys and values, and then each head's decay and beta."""
    count, _, heads = x.a.shape
    grid = {"block": count, "vector": x.qkv.shape[-1] // HEAD_DIM}
    key_heads = (grid["vector"] - heads) // 2

    def delta_inputs(
        lengths: Ref, history: Ref, gates: DeltaGates, x: Projections, vectors: Ref, scalars: Ref
    ) -> None:
        block, vector = map(lax.axis_index, grid)
        head = vector - 2 * key_heads

        def run(scratch: Ref) -> None:
            taps = mosaic.layer_of(gates.taps)
            qkv = load(x.qkv.at[block, :, rule.channels(vector)], BY_CHANNEL)
            vectors[block, vector] = rule.query_key_or_value(
                scratch, taps, history.at[block], qkv, vector, key_heads, interpret
            )

            @pl.when(head >= 0)
            def _() -> None:
                scalars[block, head, 0], scalars[block, head, 1] = rule.decay_and_beta(
                    mosaic.layer_of(gates.log_rate)[head],
                    mosaic.layer_of(gates.dt_bias)[head],
                    load(x.a.at[block, :, head], PER_ROW),
                    load(x.b.at[block, :, head], PER_ROW),
                )

        @pl.when(lengths[block] > 0)
        def _() -> None:
            pl.run_scoped(run, rule.norm_scratch(tokens=BLOCK))

    outputs = mosaic.floats(*grid.values(), BLOCK, HEAD_DIM), mosaic.floats(count, heads, 2, BLOCK)
    kernel = mosaic.launch(delta_inputs, outputs, grid, interpret=interpret)
    return kernel(lengths, history, gates, x)


def _scan(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    vectors: Float32[Array, "N vectors L K"],
    scalars: Float32[Array, "N Hv 2 L"],
    interpret: bool,
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    """Run the rule over each prompt's blocks. Padding tokens are skipped, and get no output."""
    count, heads, *_ = scalars.shape
    key_heads = (vectors.shape[1] - heads) // 2
    rows = _INTERPRETED_ROWS if interpret else _ROWS
    grid = {"block": count, "head": heads, "part": HEAD_DIM // rows}
    height = BLOCK // _STAGES
    # Without TMA, a block must be contiguous in memory, so all of a head's values are loaded.
    loaded = rows if architecture.target().has_tma else HEAD_DIM

    def delta_scan(
        recurrent_state: Ref, layer: LayerIndex, blocks: DeltaBlocks, *refs: Ref
    ) -> None:
        counts, orders, vectors, scalars, out = refs
        lead, head, part = map(lax.axis_index, grid)
        key_head = lax.div(head, heads // key_heads)
        own_rows = pl.ds(part * rows, rows)

        def place(step: Array) -> tuple[Array, Array]:
            """Return the block that a step of the pipeline is in, and its stage of that block."""
            return orders[lead, lax.div(step, _STAGES)], lax.rem(step, _STAGES)

        def streamed(vector: Array, width: int, column: Array | int) -> Any:
            def index(step: Array) -> tuple[Any, ...]:
                block, stage = place(step)
                return block, vector, stage, column

            return plgpu.BlockSpec((None, None, height, width), index)

        def gates_index(step: Array) -> tuple[Any, ...]:
            return place(step)[0], head, 0, 0

        def one_stage(states: Ref, step: tuple[Array], *refs: Ref) -> Array:
            queries, keys, values, gates, state = refs
            block, stage = place(step[0])
            values = values if loaded == rows else values.at[:, own_rows]
            inputs = [queries, keys, values, gates.at[:, pl.ds(stage * height, height)]]
            tokens = jnp.minimum(blocks.lengths[block] - stage * height, height)
            snapshot = blocks.snapshots[block]
            outputs = out.at[block, pl.ds(stage * height, height), head, own_rows]
            run = partial(_run_tokens, tokens, inputs, outputs, interpret=interpret)
            state = lax.cond(tokens > 0, run, lambda state: state, state)
            mosaic.fence()  # This orders our reads before TMA's next load.

            @pl.when((snapshot != SCRATCH) & (stage == _STAGES - 1))
            def _() -> None:
                states[snapshot] = state

            return state

        block_count = counts[lead]

        @pl.when(block_count > 0)
        def _() -> None:
            states = recurrent_state.at[:, layer.value, head, own_rows]
            stored = states.at[blocks.slots[lead]]
            state = lax.cond(
                blocks.starts[lead] > 0,
                lambda: load(stored, STATE),
                lambda: mosaic.filled(stored.shape, 0, STATE),
            )
            stored[...] = plgpu.emit_pipeline(
                partial(one_stage, states),
                grid=(block_count * _STAGES,),
                in_specs=[
                    streamed(key_head, HEAD_DIM, 0),
                    streamed(key_heads + key_head, HEAD_DIM, 0),
                    streamed(2 * key_heads + head, loaded, part if loaded == rows else 0),
                    plgpu.BlockSpec((None, None, 2, BLOCK), gates_index),
                ],
                max_concurrent_steps=2,
                init_carry=state,
            )(vectors, vectors, vectors, scalars)

    in_place = jax.new_ref(recurrent_state)
    output = mosaic.floats(count, BLOCK, heads, HEAD_DIM)
    kernel = mosaic.launch(delta_scan, output, grid, interpret=interpret)
    outputs = kernel(in_place, layer, blocks, *_prompts(blocks), vectors, scalars)
    return jax.freeze(in_place), outputs


def _prompts(blocks: DeltaBlocks) -> tuple[Int32[Array, " N"], Int32[Array, "N N"]]:
    """Return the number of blocks that each block leads, and those blocks in order.

    A prompt's first block in the call leads all of the prompt's blocks, and the others lead none.
    """
    index = jnp.arange(len(blocks.slots))
    live = blocks.lengths > 0
    same_prompt = (blocks.slots[:, None] == blocks.slots) & live
    leads = live & ~(same_prompt & (index < index[:, None])).any(1)
    return same_prompt.sum(1) * leads, jnp.argsort(~same_prompt, axis=1, stable=True)


def _run_tokens(
    count: Array,
    inputs: list[Ref],
    outputs: Ref,
    state: Float32[Array, "rows K"],
    *,
    interpret: bool,
) -> Float32[Array, "rows K"]:
    """Apply the rule for one or more tokens, and store their outputs.

    A token's output is read along with the next token's prediction, since both need the same state
    and their shuffles then overlap. What the first turn stores is overwritten.
    """
    queries, keys, values, scalars = inputs

    def output(token: Array, state: Array) -> Array:
        return rule.read(state, load(queries.at[token], PER_KEY), interpret)

    def one_token(token: Array, state: Array) -> Array:
        before = jnp.maximum(token - 1, 0)
        key = load(keys.at[token], PER_KEY)
        value = load(values.at[token], PER_VALUE)
        decay = scalars[0, token]
        update = rule.update_for(state, decay, key, value, scalars[1, token], interpret)
        outputs[before] = output(before, state)
        return rule.updated(state, decay, key, update, interpret)

    state = lax.fori_loop(0, count, one_token, state)
    outputs[count - 1] = output(count - 1, state)
    return state
