"""The forward context: everything that a layer needs apart from its weights and its input.

The layers hold the weights and say what is computed. A `ForwardContext` says how: which kernels do
the arithmetic, where earlier tokens are found, and how devices combine their results. Its defaults
are the reference implementation, which sees one whole sequence in float32 and keeps no cache. That
is the specification of the model, and what training differentiates.

Nothing subclasses the context. Prefill and decode (`engine/programs/cache.py`), the oracle's
rounding, the dumps and the training losses each fill in, or replace, some of its fields.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.model import reference
from mtp_jax.model.collectives import ONE_DEVICE, Collectives
from mtp_jax.model.layer_ops import LayerOps
from mtp_jax.model.stacks import FIRST_LAYER, LayerCursor, Loop
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.residual import Residual


@runtime_checkable
class AttentionMixer(Protocol):
    """Runs a layer's gated attention, from its projections to the input of `o_proj`."""

    def __call__(
        self, layer: LayerCursor, gates: AttentionGates, x: Heads
    ) -> Float32[Array, "T Hq D"]: ...


@runtime_checkable
class DeltaNetMixer(Protocol):
    """Runs a layer's convolution and delta rule, from its projections to its gated norm."""

    def __call__(
        self, layer: LayerCursor, gates: DeltaGates, x: Projections
    ) -> Float32[Array, "T Hv V"]: ...


@runtime_checkable
class Observer(Protocol):
    """Is shown a layer's intermediate values while the model is traced, and cannot change them.

    The names, in order, are "mixer" (what attention or the DeltaNet adds to the residual stream),
    "router_logits" (in a mixture of experts), "mlp" (what the MLP adds) and "output" (the residual
    stream after the layer). In the engine a value may be a `LazyResidual`.
    """

    def __call__(self, layer: LayerCursor, name: str, value: Residual) -> None: ...


def ignore(layer: LayerCursor, name: str, value: Residual) -> None:
    """The observer that records nothing."""


@dataclass(frozen=True)
class ForwardContext:
    """How the model is run on the tokens at `positions`."""

    positions: Int32[Array, " positions"]
    # The arithmetic that treats each token alone: matmuls, norms and experts.
    ops: LayerOps = reference.OPS
    # The two mixers are the only operations that look at other tokens, so they own any cache.
    attention: AttentionMixer = reference.attention
    deltanet: DeltaNetMixer = reference.deltanet
    # How the devices of a tensor-parallel mesh combine their partial results.
    collectives: Collectives = ONE_DEVICE
    observe: Observer = ignore
    # Without a way to loop, every layer is traced by itself, as an observer needs.
    loop: Loop | None = None
    # The model sets this as it goes.
    layer: LayerCursor = FIRST_LAYER
