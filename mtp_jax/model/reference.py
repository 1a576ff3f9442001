"""The reference implementation: one whole sequence, in float32, with no cache and no kernels.

These are the defaults of `ForwardContext`. They leave the order of each sum to XLA, so they agree
with the engine to rounding error, not bit for bit.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.model.layer_ops import UnfusedOps
from mtp_jax.model.stacks import LayerCursor
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_chunk import delta_chunk
from mtp_jax.ops.delta_gates import DeltaGates, DeltaInputs, Projections
from mtp_jax.quant import Matrix, dequantize


def einsum(subscripts: str, a: Array, b: Array, precision: str = "highest") -> Array:
    """Accumulate in float32. Below the highest precision, a GPU may round the inputs."""
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def row_sum(x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows 1"]:
    return x.sum(-1, keepdims=True)


def look_up(table: Matrix, rows: Int32[Array, " T"]) -> Float32[Array, "T H"]:
    return dequantize(table)[rows].astype(jnp.float32)


def linear(x: Float32[Array, "T n"], weight: Matrix, precision: str) -> Float32[Array, "T m"]:
    return einsum("tn,mn->tm", x, dequantize(weight), precision)


def experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
    precision: str,
) -> Float32[Array, "T H"]:
    """Run every expert on every token, and give a weight of zero to those that were not chosen."""
    weights = (jax.nn.one_hot(chosen, down.shape[0]) * routing_weights[..., None]).sum(1)
    gate, up = jnp.split(einsum("th,eih->tei", x, dequantize(gate_up), precision), 2, axis=-1)
    inner = jax.nn.silu(gate) * up * weights[..., None]
    return einsum("tei,ehi->th", inner, dequantize(down), precision)


def layer_ops(precision: str) -> UnfusedOps:
    """The reference arithmetic, with its matmuls at one of JAX's precisions."""
    return UnfusedOps(
        row_sum=row_sum,
        look_up=look_up,
        linear=partial(linear, precision=precision),
        experts=partial(experts, precision=precision),
    )


OPS = layer_ops("highest")


def attention(layer: LayerCursor, gates: AttentionGates, x: Heads) -> Float32[Array, "T Hq D"]:
    """Causal softmax attention."""
    q, k, v = gates.inputs(x, row_sum)
    group = q.shape[1] // k.shape[1]
    k = jnp.repeat(k, group, axis=1)
    v = jnp.repeat(v, group, axis=1)
    causal = jnp.tri(len(q), dtype=bool)
    scores = jnp.where(causal, einsum("thd,shd->hts", q, k), -jnp.inf)
    return gates.output(einsum("hts,shd->thd", jax.nn.softmax(scores), v), x)


def deltanet(layer: LayerCursor, gates: DeltaGates, x: Projections) -> Float32[Array, "T Hv V"]:
    """A causal convolution, then the gated delta rule, both starting from zeros."""
    channels, _, taps = gates.taps.shape
    inputs = gates.inputs(jnp.zeros((taps - 1, channels)), x, row_sum)
    return _delta_rule(inputs)


def _delta_rule(inputs: DeltaInputs) -> Float32[Array, "T Hv V"]:
    length, heads, width = inputs.v.shape

    def in_blocks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -length % BLOCK)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, BLOCK, *x.shape[1:])

    recurrent_state = jnp.zeros((heads, width, inputs.k.shape[-1]), jnp.float32)
    _, out = lax.scan(delta_chunk, recurrent_state, jax.tree.map(in_blocks, inputs))
    return out.reshape(-1, heads, width)[:length]
