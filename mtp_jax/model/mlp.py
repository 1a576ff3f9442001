"""The dense MLP and the mixture of experts."""

from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import Mixture
from mtp_jax.model.basic import Linear, matrices, random_matrix
from mtp_jax.model.context import Pass
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.experts import Router
from mtp_jax.ops.residual import Residual


class DenseMlp(nnx.Module):
    def __init__(self, hidden: int, width: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(hidden, width, rngs)
        self.up_proj = Linear(hidden, width, rngs)
        self.down_proj = Linear(width, hidden, rngs)

    def __call__(self, x: Float32[Array, "T H"], run: Pass) -> Residual:
        return self.down_proj.for_stream(run.linears(x, self.first_half())[0], run)

    def first_half(self) -> Gated:
        return Gated(*matrices(self.gate_proj, self.up_proj))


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

    def __call__(self, x: Float32[Array, "T H"], run: Pass) -> Residual:
        shared = self.shared_expert
        gates = matrices(self.gate, self.shared_expert_gate)
        scores, gate, inner = run.linears(x, *gates, shared.first_half())
        stacks = self.experts.gate_up_proj.get_value(), self.experts.down_proj.get_value()
        router = Router(self.mixture.experts_per_token, self.mixture.renormalise)
        routed = run.mixture(x, scores, *stacks, router)
        return routed + shared.down_proj.for_stream(inner, run, gate)
