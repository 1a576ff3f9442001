"""The arithmetic that treats each token alone, as the layers ask for it.

The operations of `LayerOps` are coarse, so that the engine can run each as one fused kernel.
`UnfusedOps` builds them from a few primitives instead, for training and the oracle.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops.delta_gates import GatedNorm
from mtp_jax.ops.dense import Gated, no_fma, project
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import Mixed, MixtureWeights
from mtp_jax.ops.residual import Residual, RowSum, materialize, rms_norm
from mtp_jax.quant import Layered, Matrix


@runtime_checkable
class LayerOps(Protocol):
    """Where an operation returns a `Residual`, it may leave the last sums to the next `norm`."""

    def look_up(self, table: Matrix, rows: Int32[Array, " T"], /) -> Float32[Array, "T H"]:
        """Read rows of an embedding table."""

    def linear(self, x: Float32[Array, "T n"], weight: Matrix, /) -> Float32[Array, "T m"]:
        """Compute `x @ weight.T`."""

    def linears(
        self, x: Float32[Array, "T n"], /, *weights: Matrix | Gated
    ) -> list[Float32[Array, "T _m"]]:
        """Project one input by several weights."""

    def output_linear(self, x: Float32[Array, "T n"], weight: Matrix, /) -> Residual:
        """Run a matmul whose result joins the residual stream, or starts it."""

    def delta_output(self, norm: GatedNorm, weight: Matrix, /) -> Residual:
        """Apply a DeltaNet's gated norm, and run its last matmul."""

    def mixture(
        self, stream: Residual, weights: MixtureWeights, router: Router, eps: float, /
    ) -> Mixed:
        """Normalise and route each token, and sum the weighted outputs of this device's experts."""

    def add(self, stream: Float32[Array, "T H"], update: Residual, /) -> Residual:
        """Add the output of a mixer or an MLP to the residual stream."""

    def norm(
        self,
        stream: Residual,
        weight: Float32[Array, " H"] | Layered,
        eps: float,
        /,
        *,
        for_matmuls: bool,
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        """Return the residual stream as an array, and its RMS norm.

        `for_matmuls` says that only matmuls will read the norm, so it may be returned already
        rounded to the precision in which they read.
        """


Routing = tuple[Float32[Array, "T R"], Int32[Array, "T R"]]
"""The router logits of each token's chosen experts, largest first, and those experts' indices."""
Route = Callable[[Float32[Array, "T E"], int], Routing]
"""Chooses experts, given the router logits and how many experts a token gets."""
RunExperts = Callable[
    [Float32[Array, "T H"], Matrix, Matrix, Int32[Array, "T R"], Float32[Array, "T R"]],
    Float32[Array, "T H"],
]
"""Sums the experts' outputs, given the input, both weight stacks, the choices and their weights."""


def route_top_k(router_logits: Float32[Array, "T E"], count: int) -> Routing:
    best, chosen = lax.top_k(router_logits, count)
    return best, chosen


@dataclass(frozen=True)
class UnfusedOps:
    """A `LayerOps` made of separate primitives. Use `dataclasses.replace` to change one of them."""

    row_sum: RowSum
    look_up: Callable[[Matrix, Int32[Array, " T"]], Float32[Array, "T H"]]
    linear: Callable[[Float32[Array, "T n"], Matrix], Float32[Array, "T m"]]
    experts: RunExperts
    route: Route = route_top_k
    add: Callable[[Float32[Array, "T H"], Residual], Residual] = operator.add

    def linears(
        self, x: Float32[Array, "T n"], *weights: Matrix | Gated
    ) -> list[Float32[Array, "T _m"]]:
        return [project(x, weight, self.linear) for weight in weights]

    def output_linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T H"]:
        return self.linear(x, weight)

    def delta_output(self, norm: GatedNorm, weight: Matrix) -> Float32[Array, "T H"]:
        return self.linear(norm.apply(self.row_sum), weight)

    def mixture(
        self, stream: Residual, weights: MixtureWeights, router: Router, eps: float
    ) -> Mixed:
        stream, x = self.norm(stream, weights.norm, eps, for_matmuls=True)
        router_logits, shared_gate, shared_inner = self.linears(
            x, weights.router, weights.shared_gate, weights.shared_gate_up
        )
        best, chosen = self.route(router_logits, router.count)
        routing_weights = router.routing_weights(best, router_logits, self.row_sum)
        routed = self.experts(x, weights.gate_up, weights.down, chosen, routing_weights)
        shared = self.linear(shared_inner, weights.shared_down)
        return Mixed(stream, routed + no_fma(jax.nn.sigmoid(shared_gate) * shared), router_logits)

    def norm(
        self,
        stream: Residual,
        weight: Float32[Array, " H"] | Layered,
        eps: float,
        *,
        for_matmuls: bool,
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        x = materialize(stream)
        return x, rms_norm(x, weight, eps, self.row_sum)
