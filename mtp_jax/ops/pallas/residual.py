"""`add_norm` as a kernel. A program holds one token's whole stream in its registers."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.ops import residual as plain
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import THREADS, Ref, spread
from mtp_jax.ops.residual import ExpertOutputs, LazyResidual, SplitK


@jit("eps", "narrow", "interpret")
def add_norm(
    stream: LazyResidual, weight: Float32[Array, " H"], eps: float, narrow: bool, *, interpret: bool
) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
    if len(weight) % THREADS:
        return plain.add_norm(stream, weight, eps, narrow)

    def add_norm(stream: LazyResidual, weight: Ref, materialize: Ref, normed: Ref) -> None:
        token = lax.axis_index("token")
        materialize[token] = x = reduce(jnp.add, (_formed(term, token) for term in stream.terms))
        normed[token] = mosaic.rms_norm(x, 1 + spread(weight), eps).astype(normed.dtype)

    shape = jax.eval_shape(stream.materialize).shape
    outputs = mosaic.floats(*shape), mosaic.floats(*shape, narrow=narrow)
    materialize, normed = mosaic.launch(
        add_norm, outputs, {"token": shape[0]}, interpret=interpret
    )(stream, weight)
    return materialize, normed.astype(jnp.float32)


def _formed(term: SplitK | ExpertOutputs, token: Array) -> Float32[Array, " H"]:
    if isinstance(term, SplitK):
        whole = reduce(jnp.add, (spread(part.at[token]) for part in mosaic.planes(term.values)))
        return whole if term.gate is None else no_fma(mosaic.sigmoid(term.gate[token, 0]) * whole)

    def weighted(choice: int) -> Array:
        place = term.places[token, choice]
        row = no_fma(
            spread(term.rows.at[jnp.maximum(place, 0)]) * term.routing_weights[token, choice]
        )
        return mosaic.either(place >= 0, row, jnp.zeros_like(row))

    return reduce(jnp.add, map(weighted, range(term.places.shape[1])))
