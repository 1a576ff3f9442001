"""What a DeltaNet does to each token before and after the delta rule."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32

from mtp_jax.ops.delta_chunk import DeltaInputs
from mtp_jax.ops.dense import no_fma

LENGTH_EPS = 1e-6
"""Added to the squared length of a query or a key."""


class Projections(struct.PyTreeNode):
    """A DeltaNet's four projections of each token."""

    qkv: Float32[Array, "*tokens C"]
    z: Float32[Array, "*tokens Hv V"]
    a: Float32[Array, "*tokens Hv"]
    b: Float32[Array, "*tokens Hv"]


class DeltaGates(struct.PyTreeNode):
    """A DeltaNet's small weights. `total` is the caller's way to sum a last axis."""

    taps: Float[Array, "width C"]
    log_rate: Float32[Array, " Hv"]
    dt_bias: Float32[Array, " Hv"]
    gain: Float32[Array, " V"]
    key_dim: int = struct.field(pytree_node=False)
    eps: float = struct.field(pytree_node=False)

    def inputs(
        self,
        recent: Sequence[Float32[Array, "*tokens C"]],
        x: Projections,
        tree_sum: Callable[[Array], Array],
    ) -> DeltaInputs:
        """`recent` holds each token's last few `qkv`, oldest first."""
        *tokens, heads, width = x.z.shape
        mixed = sum(no_fma(tap * seen) for tap, seen in zip(self.taps, recent, strict=True))
        keys = (self.taps.shape[1] - heads * width) // 2
        q, k, v = jnp.split(jax.nn.silu(mixed), [keys, 2 * keys], axis=-1)
        q, k = (y.reshape(*tokens, -1, self.key_dim) for y in (q, k))
        q, k = (y * lax.rsqrt(tree_sum(y * y) + LENGTH_EPS) for y in (q, k))
        return DeltaInputs(
            q=q * self.key_dim**-0.5,
            k=k,
            v=v.reshape(x.z.shape),
            log_decay=-jnp.exp(self.log_rate) * jax.nn.softplus(x.a + self.dt_bias),
            beta=jax.nn.sigmoid(x.b),
        )

    def output(
        self,
        read: Float32[Array, "*tokens Hv V"],
        x: Projections,
        tree_sum: Callable[[Array], Array],
    ) -> Float32[Array, "*tokens Hv V"]:
        """The gated norm of what the rule read from the memory."""
        unit = read * lax.rsqrt(no_fma(tree_sum(read * read) / read.shape[-1]) + self.eps)
        return unit * self.gain * jax.nn.silu(x.z)
