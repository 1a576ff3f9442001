"""The MTP head's loss on the policy's own hidden states, so that its drafts keep up."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.engine.custom_programs import Setup
from mtp_jax.model.network import Weights, assemble_part
from mtp_jax.policy.batch import Blocks
from mtp_jax.policy.parameters import Parameters, Params
from mtp_jax.quant.storage import unpack

_TABLES = "embed_tokens.weight", "lm_head.weight"


def head_loss(
    setup: Setup,
    parameters: Parameters,
    params: Params,
    target: Weights,
    blocks: Blocks,
    hidden: Float32[Array, "T H"],
    temperature: float,
) -> Float32[Array, ""]:
    """Only the head gets a gradient from it. `target` has the embedding and the output matrix."""
    from mtp_jax.training.head_loss import HeadLoss, Packed  # It imports optax, which is slow.

    head = {path: parameters.natural(path, params) for path in parameters.whole if "mtp." in path}
    tables = {path: unpack(x.value) for path, x in target.items() if path in _TABLES}
    model = assemble_part(parameters.config, head | tables)
    positions = jnp.where(blocks.is_live.ravel(), blocks.positions, 0)
    row = Packed(
        blocks.tokens.ravel(), positions, blocks.is_scored.ravel(), lax.stop_gradient(hidden)
    )
    loss = HeadLoss(temperature=temperature, exact=setup.numerics.exact, routed=not setup.mesh)
    return loss(model, row)[0]
