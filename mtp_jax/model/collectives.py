"""How the devices of a tensor-parallel mesh combine their results. See also `sharding.py`."""

from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.model.sharding import AXIS
from mtp_jax.ops.residual import LazyResidual, Residual, SplitK

_MIN_EXCHANGED_TOKENS = 64  # With fewer, a second collective costs more than its bytes save.


@dataclass(frozen=True)
class Collectives:
    """Sums are added in the order of the devices.

    An all-reduce would choose its order by the size of the array, and so by the batch. With no mesh
    every operation here is the identity.
    """

    sharded: bool

    def sum(self, x: Float32[Array, "T n"]) -> Float32[Array, "T n"]:
        """Add up every device's `x`."""
        if not self.sharded:
            return x
        return _sum(x)

    def sum_residual(self, x: Residual) -> Residual:
        """Like `sum`, but a `LazyResidual` stays lazy: the next norm does the additions."""
        if not isinstance(x, LazyResidual):
            return self.sum(x)
        if not self.sharded:
            return x
        return LazyResidual((SplitK(_terms_of_sum(x.materialize())),))

    def concatenate(self, x: Float32[Array, "T shard"]) -> Float32[Array, "T vocab"]:
        """Put every device's columns side by side."""
        if not self.sharded:
            return x
        return lax.all_gather(x, AXIS, axis=1, tiled=True)

    def first_row(self, shard_rows: int) -> Int32[Array, ""]:
        """Where this device's shard starts, in an array that is sharded by row."""
        if not self.sharded:
            return jnp.int32(0)
        return lax.axis_index(AXIS) * shard_rows

    def local_rows(
        self, rows: Int32[Array, "*shape"], shard_rows: int
    ) -> tuple[Int32[Array, "*shape"], Bool[Array, "*shape"]]:
        """Turn rows of a whole array into rows of a shard, and say which this device holds."""
        if not self.sharded:
            return rows, jnp.ones(rows.shape, bool)
        return rows % shard_rows, rows // shard_rows == lax.axis_index(AXIS)


@jax.custom_vjp
def _sum(x: Float32[Array, "T n"]) -> Float32[Array, "T n"]:
    return reduce(jnp.add, _terms_of_sum(x))


# Each device has a share of a replicated value's cotangent. JAX cannot transpose our `all_to_all`.
_sum.defvjp(lambda x: (_sum(x), None), lambda _, cotangent: (lax.psum(cotangent, AXIS),))


def _terms_of_sum(x: Float32[Array, "T n"]) -> Float32[Array, "_terms T n"]:
    """Return terms whose sum, from first to last, is that of every device's `x`.

    If each of D devices gathers the others' arrays, it receives D - 1 of them. If each adds up its
    own columns and the sums are gathered, it receives 2 (D - 1) / D. The bits are the same.
    """
    devices = lax.axis_size(AXIS)
    tokens, width = x.shape
    if devices <= 2 or tokens < _MIN_EXCHANGED_TOKENS or width % devices:
        return lax.all_gather(x, AXIS)
    own_columns = lax.all_to_all(x.reshape(tokens, devices, -1), AXIS, 1, 0)
    return lax.all_gather(reduce(jnp.add, own_columns), AXIS, axis=1, tiled=True)[None]


ONE_DEVICE = Collectives(sharded=False)
