"""Gated softmax attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import ModelConfig
from mtp_jax.model.basic import Linear, Norm
from mtp_jax.model.passes import Pass
from mtp_jax.model.rotary import rotate


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        self.config, self.layer = config, layer
        hidden, width = config.hidden_size, config.head_dim
        self.q_proj = Linear(hidden, 2 * config.query_heads * width, rngs)
        self.k_proj = Linear(hidden, config.kv_heads * width, rngs)
        self.v_proj = Linear(hidden, config.kv_heads * width, rngs)
        self.o_proj = Linear(config.query_heads * width, hidden, rngs)
        self.q_norm = Norm(width, config.norm_eps)
        self.k_norm = Norm(width, config.norm_eps)

    def keys_values(
        self, x: Float32[Array, "T H"], run: Pass
    ) -> tuple[Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        shape = (len(x), self.config.kv_heads, self.config.head_dim)
        k = self.k_norm(self.k_proj(x, run).reshape(shape), run)
        return rotate(k, run.positions, self.config), self.v_proj(x, run).reshape(shape)

    def __call__(self, x: Float32[Array, "T H"], run: Pass) -> Float32[Array, "T H"]:
        config = self.config
        # Within each head the query comes first, then its gate.
        q, gate = jnp.split(self.q_proj(x, run).reshape(len(x), config.query_heads, -1), 2, axis=-1)
        q = rotate(self.q_norm(q, run), run.positions, config) * config.head_dim**-0.5
        out = run.attend(self.layer, q, *self.keys_values(x, run)) * jax.nn.sigmoid(gate)
        return self.o_proj(out.reshape(len(x), -1), run)
