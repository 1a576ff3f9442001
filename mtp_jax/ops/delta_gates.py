"""The per-token work around the delta rule: the convolution, the gates and the norms."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32

from mtp_jax.ops.delta_rule import DeltaInputs
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.residual import RowSum
from mtp_jax.quant import Layered, dequantize, one_layer

L2_NORM_EPS = 1e-6
"""This is added to the squared length of a query or a key before it is normalised."""


class Projections(struct.PyTreeNode):
    """Each token's projections: `z` is the output gate, `a` sets the decay, and `b` sets beta."""

    qkv: Float32[Array, "*tokens C"]
    z: Float32[Array, "*tokens Hv V"]
    a: Float32[Array, "*tokens Hv"]
    b: Float32[Array, "*tokens Hv"]


class DeltaGates(struct.PyTreeNode):
    """A DeltaNet layer's weights other than its projections."""

    taps: Float[Array, "C 1 taps"] | Layered  # The depthwise convolution, oldest tap first.
    log_rate: Float32[Array, " Hv"] | Layered  # `A_log` in the checkpoint.
    dt_bias: Float32[Array, " Hv"] | Layered
    gain: Float32[Array, " V"] | Layered  # The weight of the output norm.
    key_dim: int = struct.field(pytree_node=False)
    eps: float = struct.field(pytree_node=False)

    def inputs(
        self, history: Float32[Array, "*rows history C"], x: Projections, row_sum: RowSum
    ) -> DeltaInputs:
        """Compute the delta rule's inputs. `history` holds the `qkv` before each row of tokens."""
        *tokens, heads, width = x.z.shape
        taps = dequantize(self.taps)[:, 0].T
        qkv = jnp.concatenate([history, x.qkv], axis=-2)
        convolved = sum(
            no_fma(tap * qkv[..., lag : lag + tokens[-1], :]) for lag, tap in enumerate(taps)
        )
        key_channels = (taps.shape[1] - heads * width) // 2
        q, k, v = jnp.split(jax.nn.silu(convolved), [key_channels, 2 * key_channels], axis=-1)
        q, k = (y.reshape(*tokens, -1, self.key_dim) for y in (q, k))
        q, k = (y * lax.rsqrt(row_sum(y * y) + L2_NORM_EPS) for y in (q, k))
        rate = jnp.exp(one_layer(self.log_rate))
        return DeltaInputs(
            q=q * self.key_dim**-0.5,
            k=k,
            v=v.reshape(x.z.shape),
            log_decay=-rate * jax.nn.softplus(x.a + one_layer(self.dt_bias)),
            beta=jax.nn.sigmoid(x.b),
        )

    def output(
        self,
        read: Float32[Array, "*tokens Hv V"],
        x: Projections,
        row_sum: RowSum,
    ) -> Float32[Array, "*tokens Hv V"]:
        """Apply the gated RMS norm to what the delta rule read from the recurrent state."""
        normed = read * lax.rsqrt(no_fma(row_sum(read * read) / read.shape[-1]) + self.eps)
        return normed * one_layer(self.gain) * jax.nn.silu(x.z)
