"""The per-token work around the softmax of attention: QK norm, RoPE and the output gate."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float32

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.residual import RowSum, rms_norm
from mtp_jax.quant import Layered, one_layer


class Heads(struct.PyTreeNode):
    """Each token's three projections. A head of `q` holds the query and then any output gate."""

    q: Float32[Array, "T Hq Dq"]
    k: Float32[Array, "T G D"]
    v: Float32[Array, "T G D"]

    @property
    def has_gate(self) -> bool:
        return self.q.shape[-1] > self.k.shape[-1]


class AttentionGates(struct.PyTreeNode):
    """The weights of a layer's query and key norms, if it has any, and each token's RoPE angles."""

    q_weight: Float32[Array, " D"] | Layered | None
    k_weight: Float32[Array, " D"] | Layered | None
    turns: Float32[Array, "T 2 pairs"]  # The cosines, and then the sines.
    eps: float = struct.field(pytree_node=False)
    # An FP8 cache holds the keys and the values divided by these two, so the queries and the output
    # are multiplied by them.
    kv_scales: Layered | None = None

    def inputs(
        self, x: Heads, row_sum: RowSum
    ) -> tuple[Float32[Array, "T Hq D"], Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        """Return the queries, which are already scaled for the softmax, the keys and the values."""
        width = x.k.shape[-1]

        def norm_and_rotate(y: Array, weight: Array | Layered | None) -> Array:
            return self.rotate(y if weight is None else rms_norm(y, weight, self.eps, row_sum))

        q = norm_and_rotate(x.q[..., :width], self.q_weight)
        k = norm_and_rotate(x.k, self.k_weight)
        q *= width**-0.5
        if self.kv_scales is not None:
            q *= one_layer(self.kv_scales)[0]
        return q, *self.scale_for_cache(k, x.v)

    def scale_for_cache(
        self, k: Float32[Array, "T G D"], v: Float32[Array, "T G D"]
    ) -> tuple[Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        if self.kv_scales is None:
            return k, v
        # With a division, XLA would be free to make this product of it in only some programs.
        k_factor, v_factor = 1 / one_layer(self.kv_scales)
        return k * k_factor, v * v_factor

    def output(self, attended: Float32[Array, "T Hq D"], x: Heads) -> Float32[Array, "T Hq D"]:
        """Apply the output gate, if there is one."""
        if self.kv_scales is not None:
            attended *= one_layer(self.kv_scales)[1]
        if not x.has_gate:
            return attended
        return attended * jax.nn.sigmoid(x.q[..., attended.shape[-1] :])

    def rotate(self, x: Float32[Array, "T heads D"]) -> Float32[Array, "T heads D"]:
        return rotate(x, self.turns)


def rotate(
    x: Float32[Array, "T heads D"], turns: Float32[Array, "T 2 pairs"]
) -> Float32[Array, "T heads D"]:
    """Apply partial RoPE: rotate dimension j with dimension j + pairs, and keep the rest."""
    cos, sin = jnp.split(turns, 2, axis=1)
    pairs = turns.shape[2]
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    rotated_a = no_fma(a * cos) - no_fma(b * sin)
    rotated_b = no_fma(b * cos) + no_fma(a * sin)
    return jnp.concatenate([rotated_a, rotated_b, rest], axis=-1)
