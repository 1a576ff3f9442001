"""The interface of a drafter that proposes a whole block in one pass."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter
from mtp_jax.limits import MAX_BLOCK_DRAFTS
from mtp_jax.model.layer_ops import LayerOps
from mtp_jax.ops.dense import Gated


@dataclass(frozen=True)
class Operations:
    """The engine's own kernels, for any leading axes. A token's result ignores the batch."""

    _ops: LayerOps

    def linears(self, x: Float32[Array, "*rows n"], *weights: Any) -> list[Float32[Array, "..."]]:
        """`x @ weight.T` for each weight. Those in bfloat16 take the fastest kernels."""
        products = self._ops.linears(x.reshape(-1, x.shape[-1]), *weights)
        return [product.reshape(*x.shape[:-1], -1) for product in products]

    def mlp(self, x: Float32[Array, "*rows n"], gate: Any, up: Any, down: Any) -> Array:
        """`(silu(x @ gate.T) * (x @ up.T)) @ down.T`."""
        (inner,) = self._ops.linears(x.reshape(-1, x.shape[-1]), Gated(gate, up))
        (out,) = self._ops.linears(inner, down)
        return out.reshape(*x.shape[:-1], -1)

    def norm(
        self, x: Float32[Array, "*rows n"], gain: Float32[Array, " n"], eps: float = 1e-6
    ) -> Float32[Array, "*rows n"]:
        """RMS norm over the last axis, multiplied by `gain`."""
        _, normed = self._ops.norm(x.reshape(-1, x.shape[-1]), gain - 1, eps, for_matmuls=False)
        return normed.reshape(x.shape)


@dataclass(frozen=True)
class CacheContext:
    """Tokens that the target model has just read. Those that are rejected are dropped later."""

    tokens: Int32[Array, " T"]
    positions: Int32[Array, " T"]
    layers: Float32[Array, "T read H"]  # The residual stream after each of `target_layer_ids`.
    hidden: Float32[Array, "T H"]  # After the final norm.
    ops: Operations


@dataclass(frozen=True)
class BlockContext:
    """What a block drafter may use to guess the `k` tokens after `token`.

    `token` is the last one emitted. The cache holds every position before it.
    """

    k: int
    token: Int32[Array, " B"]
    position: Int32[Array, " B"]
    hidden: Float32[Array, "B H"]  # The target model's, at the position before `token`.
    ops: Operations
    embed: Callable[[Array], Array]
    logits: Callable[[Array], Array]
    # `top_k(logits, count)` gives the largest logits, in order, and their ids.
    top_k: Callable[[Array, int], tuple[Array, Array]]
    # `attend(layer, q, k, v, causal=True, window=None)` takes [B, k + 1, heads, D] arrays for the
    # positions from `position` on, which attend to the cache and to each other. It writes to the
    # cache, so it cannot be called inside a `jit`, a `cond` or a loop of the drafter's own.
    attend: Callable[..., Array]


class BlockDrafter(Drafter):
    """A drafter that may read the target model's layers, and keep a cache of keys and values.

    The cache lies in the request's own pages, so the prefix cache shares it, and a preemption
    computes it again. Like any drafter, it cannot change an output.
    """

    target_layer_ids: Sequence[int] = ()
    """The layers, counted from 0, after which it wants the residual stream."""

    cache_shape: tuple[int, int, int] | None = None
    """The cache's layers, its KV heads and their width, or None for no cache."""

    max_drafts: int = MAX_BLOCK_DRAFTS

    def keys_values(self, params: Any, context: CacheContext) -> Sequence[tuple[Array, Array]]:
        """For each layer of the cache, the tokens' keys and values, both [T, heads, D]."""
        return ()

    @abstractmethod
    def draft_block(self, params: Any, state: Any, context: BlockContext) -> Any:
        """Return ids of shape [B, k] or logits of shape [B, k, vocab]. It is called once a step.

        A drafter whose guesses depend on the drafts before them may return any pytree instead, and
        override `draft`, which gets that as its `state`.
        """

    def draft(self, params: Any, state: Any, context: DraftContext) -> Draft:
        return Draft(state[:, context.depth])


def over_leading_axes(function: Callable[[Array], Array], axes: int) -> Callable[[Array], Array]:
    """Let a function of rows, which each have `axes` axes, take any leading axes."""
    return partial(_flattened, function, axes)


def _flattened(function: Callable[[Array], Array], axes: int, x: Array) -> Array:
    leading = jnp.shape(x)[: jnp.ndim(x) - axes]
    return function(jnp.reshape(x, (-1, *jnp.shape(x)[len(leading) :]))).reshape(*leading, -1)
