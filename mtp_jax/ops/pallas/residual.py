"""The `add_norm` kernel, which adds up the lazy residual stream and applies an RMS norm to it.

The grid has one program for each token, which holds the token's whole stream in its registers. It
reads no other token and adds the terms in their given order, so it is batch-invariant.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.ops import residual as reference
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import THREADS, Ref, load_strided
from mtp_jax.ops.residual import ExpertOutputs, LazyResidual, SplitK
from mtp_jax.quant.layered import Layered


@jit("eps", "narrow", "interpret")
def add_norm(
    stream: LazyResidual,
    weight: Float32[Array, " H"] | Layered,
    eps: float,
    narrow: bool,
    *,
    interpret: bool,
) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
    if weight.shape[0] % THREADS:  # Such a stream cannot be loaded in the strided layout.
        return reference.add_norm(stream, weight, eps, narrow)

    def add_norm(stream: LazyResidual, weight: Layered, summed: Ref, normed: Ref) -> None:
        token = lax.axis_index("token")
        x = reduce(jnp.add, (_load_term(term, token) for term in stream.terms))
        summed[token] = x
        gain = 1 + load_strided(mosaic.layer_of(weight))
        normed[token] = mosaic.rms_norm(x, gain, eps).astype(normed.dtype)

    tokens, width = jax.eval_shape(stream.materialize).shape
    outputs = mosaic.floats(tokens, width), mosaic.floats(tokens, width, narrow=narrow)
    kernel = mosaic.launch(add_norm, outputs, {"token": tokens}, interpret=interpret)
    summed, normed = kernel(stream, Layered.of(weight))
    return summed, normed.astype(jnp.float32)


def _load_term(term: SplitK | ExpertOutputs, token: Array) -> Float32[Array, " H"]:
    """Compute one token's row of `term.materialize()`, from a term that holds references."""
    if isinstance(term, SplitK):
        total = reduce(
            jnp.add, (load_strided(part.at[token]) for part in mosaic.planes(term.values))
        )
        return total if term.scale is None else no_fma(total * term.scale[token, 0])

    def weighted(choice: int) -> Array:
        place = term.places[token, choice]
        row = load_strided(term.rows.at[jnp.maximum(place, 0)])
        row = no_fma(row * term.routing_weights[token, choice])
        return mosaic.select(place >= 0, row, jnp.zeros_like(row))

    return reduce(jnp.add, map(weighted, range(term.places.shape[1])))
