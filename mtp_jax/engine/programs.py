"""Every program that runs after start-up, compiled once per process and kept on disk."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.engine import decode as decoding
from mtp_jax.engine import prefill as prefilling
from mtp_jax.engine.cached_pass import InvariantPass
from mtp_jax.engine.logprobs import Scores, score
from mtp_jax.engine.state import Setup, State, empty_state
from mtp_jax.model.network import Weights, assemble

Tree = TypeVar("Tree")


def use_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX was given another."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError, RuntimeError):  # With no home to write to, go without.
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtp-jax"
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))


def _program(function: Callable[..., Any], donate: tuple[str, ...] = ()) -> Any:
    # With excess precision XLA may skip a rounding to bfloat16 in one program and not in another.
    options = {"xla_allow_excess_precision": False}
    return jax.jit(
        function, static_argnames="setup", donate_argnames=donate, compiler_options=options
    )


def _block_logits(
    setup: Setup, weights: Weights, hidden: Float32[Array, "L H"]
) -> Float32[Array, "L vocab"]:
    return assemble(setup.config, weights).logits(
        hidden, InvariantPass(setup, jnp.arange(len(hidden)))
    )


def _block_scores(
    setup: Setup, weights: Weights, hidden: Float32[Array, "L H"], tokens: Int32[Array, " L"]
) -> Scores:
    return lax.map(lambda row: score(*row), (_block_logits(setup, weights, hidden), tokens))


def _head_step(
    setup: Setup, weights: Weights, state: State, *link: Any
) -> tuple[State, tuple[Float32[Array, "B H"], Float32[Array, "B vocab"]]]:
    state, hidden, logits = decoding.head_step(setup, assemble(setup.config, weights), state, *link)
    return state, (hidden, logits)


prefill = _program(prefilling.prefill, donate=("state",))
decode = _program(decoding.decode, donate=("state",))
head_step = _program(_head_step, donate=("state",))
block_logits = _program(_block_logits)
block_scores = _program(_block_scores)
new_state = jax.jit(empty_state, static_argnums=(0, 1, 2))


@jax.jit
def take(tree: Tree, index: Int32[Array, ""]) -> Tree:
    """One slot, or one page, of every array."""
    return jax.tree.map(lambda array: array[index], tree)


@partial(jax.jit, donate_argnums=0)
def put(tree: Tree, index: Int32[Array, ""], values: Tree) -> Tree:
    return jax.tree.map(lambda array, value: array.at[index].set(value), tree, values)
