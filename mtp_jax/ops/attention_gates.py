"""The per-token work around the softmax of gated attention: QK norm, RoPE and the output gate."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float32

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.residual import RowSum, rms_norm
from mtp_jax.quant import Layered


class Heads(struct.PyTreeNode):
    """Each token's three projections. A head of `q` holds the query and then its output gate."""

    q: Float32[Array, "T Hq two_D"]
    k: Float32[Array, "T G D"]
    v: Float32[Array, "T G D"]


class AttentionGates(struct.PyTreeNode):
    """The weights of a layer's query and key norms, and each token's RoPE angles."""

    q_weight: Float32[Array, " D"] | Layered
    k_weight: Float32[Array, " D"] | Layered
    turns: Float32[Array, "T 2 pairs"]  # The cosines, and then the sines.
    eps: float = struct.field(pytree_node=False)

    def inputs(
        self, x: Heads, row_sum: RowSum
    ) -> tuple[Float32[Array, "T Hq D"], Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        """Return the queries, which are already scaled for the softmax, the keys and the values."""
        width = x.k.shape[-1]
        q = self.rotate(rms_norm(x.q[..., :width], self.q_weight, self.eps, row_sum))
        k = self.rotate(rms_norm(x.k, self.k_weight, self.eps, row_sum))
        return q * width**-0.5, k, x.v

    def output(self, attended: Float32[Array, "T Hq D"], x: Heads) -> Float32[Array, "T Hq D"]:
        """Apply the output gate."""
        return attended * jax.nn.sigmoid(x.q[..., attended.shape[-1] :])

    def rotate(self, x: Float32[Array, "T heads D"]) -> Float32[Array, "T heads D"]:
        """Apply partial RoPE: rotate dimension j with dimension j + pairs, and keep the rest."""
        cos, sin = jnp.split(self.turns, 2, axis=1)
        pairs = self.turns.shape[2]
        a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        rotated_a = no_fma(a * cos) - no_fma(b * sin)
        rotated_b = no_fma(b * cos) + no_fma(a * sin)
        return jnp.concatenate([rotated_a, rotated_b, rest], axis=-1)
