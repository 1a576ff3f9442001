"""Gated softmax attention."""

from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import ModelConfig
from mtp_jax.model.basic import Linear, Norm, matrices
from mtp_jax.model.context import Pass
from mtp_jax.model.rotary import turns
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.residual import Residual


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layer = layer
        hidden = config.hidden_size
        width = config.head_dim
        self.q_proj = Linear(hidden, 2 * config.query_heads * width, rngs)
        self.k_proj = Linear(hidden, config.kv_heads * width, rngs)
        self.v_proj = Linear(hidden, config.kv_heads * width, rngs)
        self.o_proj = Linear(config.query_heads * width, hidden, rngs)
        self.q_norm = Norm(width, config.norm_eps)
        self.k_norm = Norm(width, config.norm_eps)

    def __call__(self, x: Float32[Array, "T H"], run: Pass) -> Residual:
        q, k, v = run.linears(x, *matrices(self.q_proj, self.k_proj, self.v_proj))
        heads = Heads(q.reshape(len(x), self.config.query_heads, -1), *map(self._by_head, (k, v)))
        out = run.attention(self.layer, self._gates(run), heads)
        return self.o_proj.for_stream(out.reshape(len(x), -1), run)

    def keys_values(
        self, x: Float32[Array, "T H"], run: Pass
    ) -> tuple[Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        k, v = map(self._by_head, run.linears(x, *matrices(self.k_proj, self.v_proj)))
        return self._gates(run).key(k, run.tree_sum), v

    def _by_head(self, x: Float32[Array, "T G*D"]) -> Float32[Array, "T G D"]:
        return x.reshape(len(x), self.config.kv_heads, -1)

    def _gates(self, run: Pass) -> AttentionGates:
        weights = self.q_norm.weight[...], self.k_norm.weight[...]
        return AttentionGates(*weights, *turns(run.positions, self.config), self.config.norm_eps)
