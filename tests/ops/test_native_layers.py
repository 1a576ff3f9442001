"""The C++ kernels work on one layer of a stack in place, and give prefill the bits of decode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.delta_gates import DeltaInputs
from mtp_jax.ops.delta_rule import DeltaBlocks, DeltaLog, DeltaRows
from mtp_jax.ops.native import backend
from mtp_jax.ops.selfcheck.inputs import noise
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.oracle.scoring.rounding import delta_token, roundings
from mtp_jax.quant import Layered, LayerIndex
from testkit.delta import random_inputs
from testkit.kernels import require_the_kernels

LAYERS = 3
WINDOW = 4
ROUNDED = Numerics(exact=False)
delta_scan = jax.jit(backend.delta_scan)
delta_rule = jax.jit(backend.delta_rule)
attend = jax.jit(backend.paged_attention, static_argnums=(6, 7))


@pytest.fixture(autouse=True)
def _needs_the_kernels():
    require_the_kernels()


def one_row(*fields):
    return np.array(fields, np.int32)[:, None]


def layer_at(place):
    return LayerIndex(jnp.array([place]))


def delta_arrays(key_dim, value_dim, slots=3):
    """Return a state, an unwritten log, and the inputs of two blocks."""
    state = noise((slots, LAYERS, 4, value_dim, key_dim))
    q, k = noise((2, 2, BLOCK, 2, key_dim), spread=key_dim**-0.5)
    log_decay, beta = np.abs(noise((2, 2, BLOCK, 4), spread=0.3))
    v = noise((2, BLOCK, 4, value_dim))
    shapes = ((slots, LAYERS, WINDOW, *x.shape[2:]) for x in (beta, k, v))
    log = DeltaLog(*(np.full(shape, np.nan, np.float32) for shape in shapes))
    return state, log, DeltaInputs(q, k, v, -log_decay, beta)


def window_at(inputs, start):
    return jax.tree.map(lambda x: np.concatenate(x)[None, start : start + WINDOW], inputs)


def assert_same_bits(left, right):
    np.testing.assert_array_equal(*(np.asarray(x).view(np.uint32) for x in (left, right)))


# The last key is too long for the kernels, so that both must fall back.
@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (32, 5), (256, 40), (288, 32)])
def test_the_delta_rule_has_the_same_bits_in_prefill_and_in_decode(key_dim, value_dim):
    """Decode accepts three tokens of each window, so two windows reach the end of the block."""
    state, log, inputs = delta_arrays(key_dim, value_dim)
    length = 75
    blocks = DeltaBlocks(*np.array([[1, 1], [64, 128], [64, length - 64], [2, 0]], np.int32))
    prefilled, outputs = delta_scan(state, layer_at(1), blocks, inputs)
    outputs = np.concatenate(outputs)

    decoded = state
    for start in range(0, length + 1, 3):
        snapshot = 2 if start < BLOCK <= start + WINDOW else 0
        rows = DeltaRows(*one_row(1, min(start, 3), WINDOW, snapshot, BLOCK - start))
        decoded, entries, out = delta_rule(
            decoded, log, layer_at(1), rows, window_at(inputs, start)
        )
        assert_same_bits(out[0, : length - start], outputs[:length][start : start + WINDOW])
        for stored, new in zip(jax.tree.leaves(log), jax.tree.leaves(entries), strict=True):
            stored[1, 1] = new[0]
    assert_same_bits(np.asarray(decoded)[1:], np.asarray(prefilled)[1:])
    assert_same_bits(np.asarray(decoded)[:, ::2], state[:, ::2])


@pytest.mark.parametrize("first", [0, 1])
def test_attention_has_the_same_bits_in_a_block_and_in_a_window(first):
    pools = noise((2, 4, LAYERS, 2, BLOCK, 96), jnp.bfloat16)
    pools[:, :, ::2] = np.nan
    pages = Pages(*pools.view(np.uint16))
    q = noise((3, BLOCK, 14, 96), spread=0.2)
    tables = np.array([[3, 1, 2]] * 3, np.int32)
    starts, lengths = np.array([[0, 64, 128], [64, 64, 21]], np.int32)
    blocks = np.concatenate(attend(q, pages, layer_at(1), tables, starts, lengths, first, ROUNDED))
    assert np.isfinite(blocks).all()
    for start in range(0, 146, 5):
        window = window_at(q, start)
        out = attend(
            window, pages, layer_at(1), tables[:1], *one_row(start, WINDOW), first, ROUNDED
        )
        assert_same_bits(out[0], blocks[start : start + WINDOW])


def test_a_loop_over_the_layers_copies_no_stack():
    state, log, inputs = delta_arrays(128, 128, slots=32)
    blocks = DeltaBlocks(*np.zeros((4, 2), np.int32))
    rows = DeltaRows(*one_row(0, 0, 0, 0, 0))
    matrix, gate_up, down, pool = (
        jax.ShapeDtypeStruct(shape, np.uint16)
        for shape in [
            (LAYERS, 8192, 128),
            (LAYERS, 64, 512, 128),
            (LAYERS, 64, 128, 256),
            (128, LAYERS, 1, BLOCK, 128),
        ]
    )

    def run(state, log, inputs, matrix, gate_up, down, pool):
        def one_layer(place, carry):
            state, x = carry
            layer = LayerIndex.of(place)
            state, out = backend.delta_scan(state, layer, blocks, inputs)
            window = jax.tree.map(lambda y: y[:1, :WINDOW], inputs.replace(v=out + x[0]))
            state, _, out = backend.delta_rule(state, log, layer, rows, window)
            out = attend(out, Pages(pool, pool), layer, one_row(0), *one_row(0, 4), 0, ROUNDED)
            x = backend.linear(out[0, 0], Layered(matrix, layer), ROUNDED, 128)
            experts = Layered(gate_up, layer), Layered(down, layer)
            chosen = x[:, :2].astype(jnp.int32)
            return state, backend.routed_experts(x, *experts, chosen, x[:, :2], chosen > 0, ROUNDED)

        return jax.lax.fori_loop(0, LAYERS, one_layer, (state, jnp.zeros((4, 128))))

    lowered = jax.jit(run, donate_argnums=0).lower(state, log, inputs, matrix, gate_up, down, pool)
    # One layer of a weight, of the state or of the pool takes at least twice this.
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1 << 20


@pytest.mark.parametrize(
    ("layer", "slot", "snapshot", "count"),
    [(-1, 1, 0, 1), (LAYERS, 1, 0, 1), (0, 3, 0, 1), (0, 1, 3, 1), (0, 1, -1, 1), (0, 1, 2, 65)],
)
def test_the_delta_kernels_refuse_an_index_that_is_out_of_range(layer, slot, snapshot, count):
    state, log, inputs = delta_arrays(32, 5)
    blocks = DeltaBlocks(*one_row(slot, 0, count, snapshot).repeat(2, axis=1))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
        jax.block_until_ready(delta_scan(state, layer_at(layer), blocks, inputs))
    rows = DeltaRows(*one_row(slot, 0, WINDOW, snapshot, count))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
        jax.block_until_ready(delta_rule(state, log, layer_at(layer), rows, window_at(inputs, 0)))


def test_a_matmul_and_attention_refuse_a_layer_that_is_out_of_range():
    stack = jnp.zeros((1, LAYERS, 1, BLOCK, 32), jnp.uint16)
    pages = Pages(stack, stack)
    q = jnp.zeros((1, 1, 1, 32))
    layer = layer_at(LAYERS)
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of range"):
        backend.linear(q[0, 0], Layered(stack[0, :, 0], layer), ROUNDED).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of range"):
        attend(q, pages, layer, one_row(0), *one_row(0, 1), 0, ROUNDED).block_until_ready()


def test_the_oracles_scan_rounds_the_state_after_just_the_tokens_that_it_is_told():
    inputs = jax.tree.map(jnp.asarray, random_inputs((BLOCK,)))
    heads, width = inputs.v.shape[1:]
    empty = jnp.zeros((2, 1, heads, width, inputs.k.shape[-1]))
    blocks = DeltaBlocks(*jnp.array([[1], [0], [BLOCK], [0]]))
    given = empty, LayerIndex.of(0), blocks, jax.tree.map(lambda x: x[None], inputs)
    dropped = jnp.where(jnp.arange(BLOCK) >= 40, 16, 0)
    state, out = backend.rounded_delta_scan(*given, dropped[None])
    _, exact = backend.delta_scan(*given)
    np.testing.assert_array_equal(out[0, :41], exact[0, :41])
    np.testing.assert_array_equal(state, state.astype(jnp.bfloat16).astype(jnp.float32))

    rounding = jax.tree.map(jnp.asarray, roundings(Precision("bfloat16"))[0])

    def one_token(state, token):
        state, read = delta_token(state, token[0])
        return jnp.where(token[1] > 0, rounding.as_stored(state), state), read

    _, expected = jax.lax.scan(one_token, empty[0, 0].swapaxes(1, 2), (inputs, dropped))
    assert np.abs(out[0] - expected).mean() < np.abs(exact[0] - expected).mean() / 10
