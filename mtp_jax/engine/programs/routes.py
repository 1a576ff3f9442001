"""The experts that each token was routed to, for `enable_return_routed_experts`.

They are kept by page like keys and values, so a prompt from the prefix cache has them too, and
those of rejected drafts are overwritten before the sequence's length reaches them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, UInt

from mtp_jax.config import ModelConfig
from mtp_jax.engine.programs.rows import Rows
from mtp_jax.limits import BLOCK
from mtp_jax.model.layer_ops import route_top_k
from mtp_jax.quant import LayerIndex

Routes = UInt[Array, "pages block layers R"]


def empty_routes(config: ModelConfig, pages: int) -> Routes | None:
    """As in vLLM, a dense layer has zeros, and the dtype is the least that holds every expert."""
    if not (config.records_routes and config.mixture):
        return None
    shape = pages, BLOCK, config.num_layers, config.mixture.experts_per_token
    return jnp.zeros(shape, np.min_scalar_type(config.mixture.experts - 1))


def with_layer(
    routes: Routes, rows: Rows, layer: LayerIndex, router_logits: Float32[Array, "T E"]
) -> Routes:
    _, chosen = route_top_k(router_logits, routes.shape[-1])
    page = jnp.take_along_axis(rows.tables, rows.positions // BLOCK, axis=1)
    place = page, rows.positions % BLOCK, layer.value
    return routes.at[place].set(rows.by_row(chosen).astype(routes.dtype))
