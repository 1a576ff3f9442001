"""Logits from hidden states outside a forward pass: for scoring, and cheaper ones for drafting."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.fused_ops import FusedOps
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.dense import look_up, tree_sum
from mtp_jax.ops.native.backend import row_products
from mtp_jax.ops.native.rough_logits import RoughMatrix, rough_logits
from mtp_jax.quant import Matrix
from mtp_jax.quant.panels import PanelWeight


def all_logits(
    setup: Setup, weights: Weights, hidden: Float32[Array, "T H"]
) -> Float32[Array, "T vocab"]:
    """The logits that prefill and decode compute from these hidden states, bit for bit."""
    ctx = ForwardContext(
        positions=jnp.arange(len(hidden)),
        ops=FusedOps(setup, live=jnp.ones((1, len(hidden)), bool)),
        collectives=setup.collectives,
    )
    return assemble(setup.config, weights).logits(hidden, ctx)


@jax.named_scope("logits")
def first_logits(
    setup: Setup,
    table: Matrix,
    hidden: Float32[Array, "B H"],
    count: int,
    whole: Bool[Array, " B"] | None = None,
    *,
    rough: RoughMatrix | None = None,
) -> Float32[Array, "B vocab"]:
    """The logits of the first `count` ids, and -inf for the rest. Rows marked `whole` get all.

    With a `rough` copy of the table, all but the largest of them may be approximate.
    """
    if whole is None:
        whole = jnp.zeros(len(hidden), bool)
    outputs = min(count, table.shape[0])
    if rough and setup.kernels.native and isinstance(table, Array):
        return rough_logits(hidden, jnp.where(whole, len(table), outputs), table, rough)
    shard = setup.kernels.shortlist_linear(hidden, table, whole.any(), setup.numerics, outputs)
    logits = setup.collectives.concatenate(shard)
    wanted = whole[:, None] | (jnp.arange(logits.shape[1]) < count)
    return jnp.where(wanted, logits, -jnp.inf)


@jax.named_scope("logits")
def logits_of(
    setup: Setup, table: Matrix, hidden: Float32[Array, "B H"], tokens: Int32[Array, "B n"]
) -> Float32[Array, "B n"]:
    """The logits of just these tokens, reading only their rows of the output matrix."""
    rows, is_local = setup.collectives.local_rows(tokens, table.shape[0])
    if setup.kernels.native and isinstance(table, PanelWeight):
        logits = row_products(hidden, table, rows, setup.numerics)
    else:
        logits = tree_sum(look_up(table, rows) * hidden[:, None])[..., 0]
    return setup.collectives.sum(jnp.where(is_local, logits, 0))
