"""What gated attention does to each token before and after the softmax."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float32

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.residual import rms_norm


class Heads(struct.PyTreeNode):
    """A layer's three projections of each token. In a head the query comes first, then its gate."""

    q: Float32[Array, "T Hq 2*D"]
    k: Float32[Array, "T G D"]
    v: Float32[Array, "T G D"]


class AttentionGates(struct.PyTreeNode):
    """Its norms' weights and each token's rotation. `total` sums a last axis."""

    q_weight: Float32[Array, " D"]
    k_weight: Float32[Array, " D"]
    cos: Float32[Array, "T pairs"]
    sin: Float32[Array, "T pairs"]
    eps: float = struct.field(pytree_node=False)

    def inputs(
        self, x: Heads, tree_sum: Callable[[Array], Array]
    ) -> tuple[Float32[Array, "T Hq D"], Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        """The scaled queries, the keys and the values."""
        width = x.k.shape[-1]
        q = self.rotate(rms_norm(x.q[..., :width], self.q_weight, self.eps, tree_sum))
        return q * width**-0.5, self.key(x.k, tree_sum), x.v

    def key(
        self, k: Float32[Array, "T G D"], tree_sum: Callable[[Array], Array]
    ) -> Float32[Array, "T G D"]:
        return self.rotate(rms_norm(k, self.k_weight, self.eps, tree_sum))

    def output(self, read: Float32[Array, "T Hq D"], x: Heads) -> Float32[Array, "T Hq D"]:
        return read * jax.nn.sigmoid(x.q[..., read.shape[-1] :])

    def rotate(self, x: Float32[Array, "T heads D"]) -> Float32[Array, "T heads D"]:
        """Turn dimension j with dimension j + pairs, and leave the rest alone."""
        cos = self.cos[:, None]
        sin = self.sin[:, None]
        pairs = self.cos.shape[1]
        a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        turned = no_fma(a * cos) - no_fma(b * sin), no_fma(b * cos) + no_fma(a * sin)
        return jnp.concatenate([*turned, rest], axis=-1)
