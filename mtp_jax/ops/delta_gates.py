"""The per-token work around the delta rule: the convolution, the gates and the norms."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Shaped

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.residual import RowSum
from mtp_jax.quant import Layered, dequantize, one_layer
from mtp_jax.quant.trainable import Trainable

L2_NORM_EPS = 1e-6
"""This is added to the squared length of a query or a key before it is normalised."""


class Projections(struct.PyTreeNode):
    """The projections of each token that the rule reads. `a` sets the decay, and `b` sets beta."""

    qkv: Float32[Array, "*tokens C"]
    a: Float32[Array, "*tokens Hv"]
    b: Float32[Array, "*tokens Hv"]


class DeltaInputs(struct.PyTreeNode):
    """Each token's inputs to the rule. Value head j uses key head j // (Hv / Hk)."""

    q: Float32[Array, "*tokens Hk K"]
    k: Float32[Array, "*tokens Hk K"]
    v: Float32[Array, "*tokens Hv V"]
    log_decay: Float32[Array, "*tokens Hv"]
    beta: Float32[Array, "*tokens Hv"]


class DeltaGates(struct.PyTreeNode):
    """A DeltaNet layer's weights other than its projections and its norm."""

    # The depthwise convolution, oldest tap first.
    taps: Shaped[Array, "C 1 taps"] | Layered | Trainable
    log_rate: Float32[Array, " Hv"] | Layered  # `A_log` in the checkpoint.
    dt_bias: Float32[Array, " Hv"] | Layered
    key_dim: int = struct.field(pytree_node=False)
    value_dim: int = struct.field(pytree_node=False)

    def inputs(
        self, history: Float32[Array, "*rows history C"], x: Projections, row_sum: RowSum
    ) -> DeltaInputs:
        """Compute the delta rule's inputs. `history` holds the `qkv` before each row of tokens."""
        *tokens, heads = x.a.shape
        taps = dequantize(self.taps)[:, 0].T
        qkv = jnp.concatenate([history, x.qkv], axis=-2)
        convolved = sum(
            no_fma(tap * qkv[..., lag : lag + tokens[-1], :]) for lag, tap in enumerate(taps)
        )
        key_channels = (taps.shape[1] - heads * self.value_dim) // 2
        q, k, v = jnp.split(jax.nn.silu(convolved), [key_channels, 2 * key_channels], axis=-1)
        q, k = (y.reshape(*tokens, -1, self.key_dim) for y in (q, k))
        q, k = (y * lax.rsqrt(row_sum(y * y) + L2_NORM_EPS) for y in (q, k))
        rate = jnp.exp(one_layer(self.log_rate))
        return DeltaInputs(
            q=q * self.key_dim**-0.5,
            k=k,
            v=v.reshape(*tokens, heads, self.value_dim),
            log_decay=-rate * jax.nn.softplus(x.a + one_layer(self.dt_bias)),
            beta=jax.nn.sigmoid(x.b),
        )


class GatedNorm(struct.PyTreeNode):
    """A gated RMS norm, not yet applied, of what the delta rule `read` from its state."""

    read: Float32[Array, "T Hv V"]
    z: Float32[Array, "T Hv V"]  # The output gate.
    gain: Float32[Array, " V"] | Layered
    eps: float = struct.field(pytree_node=False)

    def apply(self, row_sum: RowSum) -> Float32[Array, "T n"]:
        """Return the heads side by side."""
        read = self.read
        normed = read * lax.rsqrt(no_fma(row_sum(read * read) / read.shape[-1]) + self.eps)
        return (normed * one_layer(self.gain) * jax.nn.silu(self.z)).reshape(len(read), -1)
