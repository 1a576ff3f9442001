"""The jitted form of every program that the engine runs.

JAX keeps whatever a jitted function has compiled for as long as the function lives. A program takes
up to 1,000 of the 65,530 memory maps that Linux usually allows a process, so each `Setup` has
jitted functions of its own, which go when its engines do.
"""

import gc
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import jax
from jax import Array
from jaxtyping import Int32, UInt32

from mtp_jax.checkpoint.place import weight_specs
from mtp_jax.engine.programs import decode as decoding
from mtp_jax.engine.programs import draft as drafting
from mtp_jax.engine.programs import prefill as prefilling
from mtp_jax.engine.programs import scoring
from mtp_jax.engine.programs.logits import all_logits
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State, empty_state, state_specs
from mtp_jax.model.network import Weights
from mtp_jax.ops import COMPILER_OPTIONS

Tree = TypeVar("Tree")
_MAPS = Path("/proc/self/maps")
_SPARE_MAPS = 30_000  # With more than so many, programs that no engine uses are unloaded.


@dataclass(eq=False)
class Programs:
    """The jitted functions of one setup, which equal setups share."""

    jitted: dict["PerSetup", Any] = field(default_factory=dict)


_held: WeakValueDictionary[Setup, Programs] = WeakValueDictionary()
# These are kept for code that makes and drops the same engine again and again, as `verify` does.
_latest: deque[Programs] = deque(maxlen=32)
_lock = threading.RLock()


def programs_of(setup: Setup) -> Programs:
    with _lock:
        programs = _held.get(setup)
        if programs is None:
            while _latest and _memory_maps() > _SPARE_MAPS:
                release([_latest[0]])
            programs = _held[setup] = Programs()
            if setup.drafting.is_head:  # Any other setup equals only itself.
                _latest.append(programs)
        return programs


def _memory_maps() -> int:
    return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


def release(held: list[Programs]) -> None:
    """Empty the list, and unload those of its programs that nothing else holds."""
    with _lock:
        while held:
            if held[-1] in _latest:
                _latest.remove(held[-1])
            held.pop()
    gc.collect()


@dataclass(frozen=True, eq=False)
class PerSetup:
    """`jax.jit(function, **options)`, for a function whose first argument is a setup."""

    function: Callable[..., Any]
    options: dict[str, Any]

    def __call__(self, setup: Setup, *arguments: Any) -> Any:
        return self._for(setup)(setup, *arguments)

    def trace(self, setup: Setup, *arguments: Any) -> jax.stages.Traced:
        return self._for(setup).trace(setup, *arguments)

    def lower(self, setup: Setup, *arguments: Any) -> jax.stages.Lowered:
        return self._for(setup).lower(setup, *arguments)

    def _for(self, setup: Setup) -> Any:
        jitted = programs_of(setup).jitted
        if self not in jitted:
            own = wraps(self.function)(partial(self.function))  # JAX's caches go by its identity.
            jitted.setdefault(self, jax.jit(own, **self.options))
        return jitted[self]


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

    donated = (2,) if stateful else ()
    options = {"donate_argnums": donated, "compiler_options": COMPILER_OPTIONS}
    return PerSetup(on_devices, {"static_argnums": 0, **options})


prefill = program(prefilling.prefill, stateful=True)
decode = program(decoding.decode, stateful=True)
draft = program(drafting.draft, stateful=True)
head_step = program(scoring.head_step, stateful=True)
greedy_block_drafts = program(scoring.greedy_block_drafts, stateful=True)
prefill_with_layers = program(prefilling.prefill_with_layers, stateful=True)
block_logits = program(all_logits)
block_scores = program(scoring.block_scores)
token_logprobs = program(scoring.token_logprobs)


def _new_state(setup: Setup, slots: int, pages: int, snapshots: int) -> State:
    """Allocate an empty state, sharded over the mesh if there is one."""
    shard = partial(empty_state, setup.config, setup.dtype, slots, pages, snapshots, setup.drafting)
    if setup.mesh is None:
        return shard()
    return jax.shard_map(
        shard, mesh=setup.mesh, in_specs=(), out_specs=state_specs(), check_vma=False
    )()


new_state = PerSetup(_new_state, {"static_argnums": (0, 1, 2, 3)})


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
