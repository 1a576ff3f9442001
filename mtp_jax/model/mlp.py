"""The dense MLP and the mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import Mixture
from mtp_jax.model.basic import Linear, random_matrix
from mtp_jax.model.passes import Pass
from mtp_jax.ops.dense import rounded


class DenseMlp(nnx.Module):
    def __init__(self, hidden: int, width: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(hidden, width, rngs)
        self.up_proj = Linear(hidden, width, rngs)
        self.down_proj = Linear(width, hidden, rngs)

    def __call__(self, x: Float32[Array, "T H"], run: Pass) -> Float32[Array, "T H"]:
        return self.down_proj(jax.nn.silu(self.gate_proj(x, run)) * self.up_proj(x, run), run)


class Experts(nnx.Module):
    """Every expert's matrices in two stacks, the gate's rows before those of `up`."""

    def __init__(self, hidden: int, mixture: Mixture, rngs: nnx.Rngs) -> None:
        self.gate_up_proj = random_matrix(rngs, mixture.experts, 2 * mixture.expert_width, hidden)
        self.down_proj = random_matrix(rngs, mixture.experts, hidden, mixture.expert_width)


class MixtureMlp(nnx.Module):
    def __init__(self, hidden: int, mixture: Mixture, rngs: nnx.Rngs) -> None:
        self.mixture = mixture
        self.gate = Linear(hidden, mixture.experts, rngs)
        self.experts = Experts(hidden, mixture, rngs)
        self.shared_expert = DenseMlp(hidden, mixture.shared_width, rngs)
        self.shared_expert_gate = Linear(hidden, 1, rngs)

    def __call__(self, x: Float32[Array, "T H"], run: Pass) -> Float32[Array, "T H"]:
        scores = self.gate(x, run)
        best, chosen = run.route(scores, self.mixture.experts_per_token)
        top = best[:, :1]
        among = best if self.mixture.renormalise else scores
        shares = jnp.exp(best - top) / run.total(jnp.exp(among - top))
        stacks = self.experts.gate_up_proj.get_value(), self.experts.down_proj.get_value()
        shared = jax.nn.sigmoid(self.shared_expert_gate(x, run)) * self.shared_expert(x, run)
        return run.experts(x, *stacks, chosen, shares) + rounded(shared)
