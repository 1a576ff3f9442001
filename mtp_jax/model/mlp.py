"""The dense MLP and the mixture of experts.

Each is given the norm that precedes it, so that a backend can fuse the two. It returns the residual
stream as an array, and what it adds to that.
"""

from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import Mixture
from mtp_jax.model.basic import Linear, RmsNorm, random_matrix
from mtp_jax.model.context import ForwardContext
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import MixtureWeights
from mtp_jax.ops.residual import Residual


class DenseMlp(nnx.Module):
    def __init__(self, hidden: int, width: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(hidden, width, rngs)
        self.up_proj = Linear(hidden, width, rngs)
        self.down_proj = Linear(width, hidden, rngs)

    def __call__(
        self, stream: Residual, norm: RmsNorm, ctx: ForwardContext
    ) -> tuple[Float32[Array, "T H"], Residual]:
        stream, x = norm.pre_norm(stream, ctx)
        (inner,) = ctx.backend.linears(x, self.gate_up)
        return stream, self.down_proj.as_residual(inner, ctx)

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

    def __call__(
        self, stream: Residual, norm: RmsNorm, ctx: ForwardContext
    ) -> tuple[Float32[Array, "T H"], Residual]:
        weights = MixtureWeights(
            norm=norm.weight.get_value(),
            router=self.gate.matrix,
            gate_up=self.experts.gate_up_proj.get_value(),
            down=self.experts.down_proj.get_value(),
            shared_gate=self.shared_expert_gate.matrix,
            shared_gate_up=self.shared_expert.gate_up,
            shared_down=self.shared_expert.down_proj.matrix,
        )
        router = Router(self.mixture.experts_per_token, self.mixture.renormalise)
        mixed = ctx.backend.mixture(stream, weights, router, norm.eps)
        ctx.observe(ctx.layer, "router_logits", mixed.router_logits)
        return mixed.stream, mixed.update
