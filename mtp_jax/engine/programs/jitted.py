"""The jitted form of every program that the engine runs."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32, UInt32

from mtp_jax.checkpoint.place import weight_specs
from mtp_jax.engine.programs import decode as decoding
from mtp_jax.engine.programs import prefill as prefilling
from mtp_jax.engine.programs.logits import all_logits
from mtp_jax.engine.programs.state import Setup, State, empty_state, state_specs
from mtp_jax.model.network import Weights
from mtp_jax.ops import COMPILER_OPTIONS
from mtp_jax.ops.logprobs import Scores

Tree = TypeVar("Tree")


def program(function: Callable[..., Any], *, stateful: bool = False) -> Any:
    """Jit `function(setup, weights, *inputs)`, with the setup as a static argument.

    A `stateful` function takes a `State` as its first input, which is donated, and returns the new
    state and a result. On a mesh, every device runs the function on its own shard of the weights
    and the state. The other inputs and the result are replicated.
    """

    @wraps(function)
    def on_devices(setup: Setup, weights: Weights, *inputs: Any) -> Any:
        if setup.mesh is None:
            return function(setup, weights, *inputs)
        input_specs: list[Any] = [jax.P() for _ in inputs]
        output_specs: Any = jax.P()
        if stateful:
            input_specs[0] = state_specs()
            output_specs = (state_specs(), jax.P())
        return jax.shard_map(
            partial(function, setup),
            mesh=setup.mesh,
            in_specs=(weight_specs(weights), *input_specs),
            out_specs=output_specs,
            check_vma=False,
        )(weights, *inputs)

    return jax.jit(
        on_devices,
        static_argnums=0,
        donate_argnums=(2,) if stateful else (),
        compiler_options=COMPILER_OPTIONS,
    )


def _block_scores(
    setup: Setup, weights: Weights, hidden: Float32[Array, "L H"], tokens: Int32[Array, " L"]
) -> Scores:
    """Score each of `tokens` under the logits of the hidden state in its row."""
    logits = all_logits(setup, weights, hidden)
    return setup.kernels.score(logits, tokens, jnp.ones(len(tokens), bool))


prefill = program(prefilling.prefill, stateful=True)
decode = program(decoding.decode, stateful=True)
draft = program(decoding.draft, stateful=True)
head_step = program(decoding.head_step, stateful=True)
greedy_block = program(decoding.greedy_block, stateful=True)
tapped_prefill = program(prefilling.tapped_prefill, stateful=True)
block_logits = program(all_logits)
block_scores = program(_block_scores)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def new_state(setup: Setup, slots: int, pages: int, snapshots: int) -> State:
    """Allocate an empty state, sharded over the mesh if there is one."""
    shard = partial(empty_state, setup.config, setup.dtype, slots, pages, snapshots, setup.drafting)
    if setup.mesh is None:
        return shard()
    return jax.shard_map(
        shard, mesh=setup.mesh, in_specs=(), out_specs=state_specs(), check_vma=False
    )()


@jax.jit
def take(tree: Tree, index: Int32[Array, ""]) -> Tree:
    """Read one slot, or one page, of every array in `tree`."""
    return jax.tree.map(lambda array: array[index], tree)


@partial(jax.jit, donate_argnums=0)
def put(tree: Tree, index: Int32[Array, ""], values: Tree) -> Tree:
    """Overwrite one slot, or one page, of every array in `tree`, which is donated."""
    return jax.tree.map(lambda array, value: array.at[index].set(value), tree, values)


@partial(jax.jit, donate_argnums=0)
def put_masks(
    banned: UInt32[Array, "S window words"], rows: UInt32[Array, "N place_and_words"]
) -> UInt32[Array, "S window words"]:
    """Each row holds a slot, a position in the window, and then the tokens that it allows.

    They come as one array because every transfer to the device takes time.
    """
    return banned.at[rows[:, 0], rows[:, 1]].set(~rows[:, 2:])
