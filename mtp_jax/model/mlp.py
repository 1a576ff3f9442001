"""The dense MLP and the mixture of experts."""

from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import Mixture
from mtp_jax.model.basic import Linear, random_matrix
from mtp_jax.model.context import ForwardContext
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.experts import Router
from mtp_jax.ops.residual import Residual


class DenseMlp(nnx.Module):
    def __init__(self, hidden: int, width: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(hidden, width, rngs)
        self.up_proj = Linear(hidden, width, rngs)
        self.down_proj = Linear(width, hidden, rngs)

    def __call__(self, x: Float32[Array, "T H"], ctx: ForwardContext) -> Residual:
        (inner,) = ctx.backend.linears(x, self.gate_up)
        return self.down_proj.as_residual(inner, ctx)

    @property
    def gate_up(self) -> Gated:
        return Gated(self.gate_proj.matrix, self.up_proj.matrix)


class Experts(nnx.Module):
    """Every expert's matrices, in two stacks. In `gate_up_proj` the gate's rows come first."""

    def __init__(self, hidden: int, mixture: Mixture, rngs: nnx.Rngs) -> None:
        self.gate_up_proj = random_matrix(rngs, mixture.experts, 2 * mixture.expert_width, hidden)
        self.down_proj = random_matrix(rngs, mixture.experts, hidden, mixture.expert_width)


class MixtureMlp(nnx.Module):
    """A mixture of routed experts, plus one shared expert that a sigmoid gate scales."""

    def __init__(self, hidden: int, mixture: Mixture, rngs: nnx.Rngs) -> None:
        self.mixture = mixture
        self.gate = Linear(hidden, mixture.experts, rngs)
        self.experts = Experts(hidden, mixture, rngs)
        self.shared_expert = DenseMlp(hidden, mixture.shared_width, rngs)
        self.shared_expert_gate = Linear(hidden, 1, rngs)

    def __call__(self, x: Float32[Array, "T H"], ctx: ForwardContext) -> Residual:
        router_logits, shared_gate, shared_inner = ctx.backend.linears(
            x, self.gate.matrix, self.shared_expert_gate.matrix, self.shared_expert.gate_up
        )
        ctx.observe(ctx.layer, "router_logits", router_logits)
        routed = ctx.backend.mixture(
            x,
            router_logits,
            self.experts.gate_up_proj.get_value(),
            self.experts.down_proj.get_value(),
            Router(self.mixture.experts_per_token, self.mixture.renormalise),
        )
        return routed + self.shared_expert.down_proj.as_residual(shared_inner, ctx, shared_gate)
