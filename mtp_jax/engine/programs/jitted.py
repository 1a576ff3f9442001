"""Every program that runs after start-up, compiled once per process and kept on disk."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.checkpoint.place import weight_spec
from mtp_jax.engine.programs import decode as decoding
from mtp_jax.engine.programs import prefill as prefilling
from mtp_jax.engine.programs.cached_pass import InvariantPass
from mtp_jax.engine.programs.state import Setup, State, empty_state, state_specs
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops import COMPILER_OPTIONS
from mtp_jax.ops.logprobs import Scores
from mtp_jax.utils.cache_folder import cache_folder

Tree = TypeVar("Tree")


def use_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX was given another."""
    if jax.config.values["jax_compilation_cache_dir"] is None and (folder := cache_folder()):
        jax.config.update("jax_compilation_cache_dir", str(folder))


def program(function: Callable[..., Any], *, stateful: bool = False) -> Any:
    """Jit a function of the setup, the weights and, if `stateful`, a state that it replaces.

    On a mesh every device runs it on its own share, and all of them get the same result.
    """

    @wraps(function)
    def on_devices(setup: Setup, weights: Weights, *inputs: Any) -> Any:
        if setup.mesh is None:
            return function(setup, weights, *inputs)
        state = [state_specs()] * stateful
        return jax.shard_map(
            partial(function, setup),
            mesh=setup.mesh,
            in_specs=(weight_specs(weights), *state, *[jax.P()] * (len(inputs) - stateful)),
            out_specs=(*state, jax.P()) if stateful else jax.P(),
            check_vma=False,
        )(weights, *inputs)

    return jax.jit(
        on_devices,
        static_argnums=0,
        donate_argnums=(2,) * stateful,
        compiler_options=COMPILER_OPTIONS,
    )


def weight_specs(weights: Weights) -> dict[str, jax.P]:
    return {path: weight_spec(path) for path in weights}


def _block_logits(
    setup: Setup, weights: Weights, hidden: Float32[Array, "L H"]
) -> Float32[Array, "L vocab"]:
    return assemble(setup.config, weights).logits(
        hidden, InvariantPass(setup, jnp.arange(len(hidden)))
    )


def _block_scores(
    setup: Setup, weights: Weights, hidden: Float32[Array, "L H"], tokens: Int32[Array, " L"]
) -> Scores:
    logits = _block_logits(setup, weights, hidden)
    return setup.kernels.score(logits, tokens, jnp.ones(len(tokens), bool))


def _head_step(
    setup: Setup, weights: Weights, state: State, *link: Any
) -> tuple[State, tuple[Float32[Array, "B H"], Float32[Array, "B vocab"]]]:
    state, hidden, logits = decoding.head_step(setup, assemble(setup.config, weights), state, *link)
    return state, (hidden, logits)


prefill = program(prefilling.prefill, stateful=True)
decode = program(decoding.decode, stateful=True)
head_step = program(_head_step, stateful=True)
block_logits = program(_block_logits)
block_scores = program(_block_scores)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def new_state(setup: Setup, slots: int, pages: int, snapshots: int) -> State:
    share = partial(empty_state, setup.config, setup.dtype, slots, pages, snapshots, setup.drafting)
    if setup.mesh is None:
        return share()
    return jax.shard_map(
        share, mesh=setup.mesh, in_specs=(), out_specs=state_specs(), check_vma=False
    )()


@jax.jit
def take(tree: Tree, index: Int32[Array, ""]) -> Tree:
    """One slot, or one page, of every array."""
    return jax.tree.map(lambda array: array[index], tree)


@partial(jax.jit, donate_argnums=0)
def put(tree: Tree, index: Int32[Array, ""], values: Tree) -> Tree:
    return jax.tree.map(lambda array, value: array.at[index].set(value), tree, values)
