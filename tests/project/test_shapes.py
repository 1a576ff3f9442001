"""The shape annotations of the source are checked while these tests run."""

import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError, jaxtyped

from mtp_jax.ops.attention import Pages
from mtp_jax.ops.dense import tree_sum
from mtp_jax.ops.residual import rms_norm
from testkit.shapes import check


def test_a_wrong_dtype_is_caught():
    with pytest.raises(TypeCheckError):
        tree_sum(jnp.zeros((2, 4), jnp.int32))


def test_an_axis_that_would_broadcast_is_caught():
    rms_norm(jnp.zeros((2, 4)), jnp.zeros(4), 1e-6, tree_sum)
    with pytest.raises(TypeCheckError):
        rms_norm(jnp.zeros((2, 4)), jnp.zeros(1), 1e-6, tree_sum)


def test_the_fields_of_a_pytree_are_checked_against_each_other():
    @jaxtyped(typechecker=check)
    def takes(pages: Pages):
        pass

    pool = jnp.zeros((3, 2, 1, 64, 8))
    takes(Pages(pool, pool))
    with pytest.raises(TypeCheckError):
        takes(Pages(pool, pool[:2]))
