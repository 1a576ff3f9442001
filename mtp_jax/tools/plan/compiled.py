"""The engine's own programs, compiled for a card, and what the compiler says of them."""

from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mtp_jax.checkpoint.place import whole_shape
from mtp_jax.engine.memory.capacity import Capacity
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.decode import DecodeBatch
from mtp_jax.engine.programs.prefill import PrefillBatch
from mtp_jax.engine.programs.state import Setup, state_specs
from mtp_jax.limits import BLOCK
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.storage import size_in_bytes
from mtp_jax.tools.plan.deviceless import KernelUse, compile_and_report
from mtp_jax.tools.plan.thunks import Schedule


@dataclass(frozen=True)
class Program(Schedule):
    """Bytes are of one device."""

    name: str
    total_bytes: int
    temporary_bytes: int
    state_in_place: bool
    buffers: int  # The arguments and results of one call, which the host handles one by one.
    kernels: list[KernelUse]  # Those that no earlier program in this process had.


def abstract_call(
    name: str, capacity: Capacity, kernels: Kernels, mesh: Mesh, k: int, size: int = 0
) -> tuple[Any, tuple[Any, ...]]:
    """`prefill`, `decode` or `score`, and stand-ins for its arguments: `size` rows, or the most."""
    footprint = capacity.footprint
    setup = Setup(
        footprint.shard,
        footprint.dtype,
        kernels,
        mesh if mesh.size > 1 else None,
        footprint.drafting,
    )

    def across(specs: Any, shares: Any) -> Any:
        def whole(spec: jax.P, share: Any) -> Any:
            shape = whole_shape(share.shape, spec, mesh.size)
            sharding = jax.NamedSharding(mesh, spec)
            return jax.ShapeDtypeStruct(shape, share.dtype, sharding=sharding)

        return jax.tree.map(
            lambda spec, tree: jax.tree.map(lambda x: whole(spec, x), tree), specs, shares
        )

    def given(*shape: int, dtype: Any = jnp.int32) -> Any:
        return across(jax.P(), jax.ShapeDtypeStruct(shape, dtype))

    shares = footprint.weights | footprint.drafter_params
    weights = across(jitted.weight_specs(shares), shares)
    if name == "score":
        hidden = given(BLOCK, setup.config.hidden_size, dtype=jnp.float32)
        return jitted.block_scores, (setup, weights, hidden, given(BLOCK))
    state = across(state_specs(), _state(capacity))
    rows = size or (capacity.slots if name == "decode" else capacity.blocks_per_step)
    each = given(rows)
    tables = given(rows, capacity.table_width)
    flags = given(rows, dtype=bool)
    if name == "decode":
        return jitted.decode, (
            setup,
            weights,
            state,
            DecodeBatch(each, tables, given(rows, k), flags),
        )
    batch = PrefillBatch(given(rows, BLOCK), each, tables, each, each, flags, each)
    return jitted.prefill, (setup, weights, state, batch)


def compile_program(
    name: str, capacity: Capacity, kernels: Kernels, mesh: Mesh, k: int, size: int = 0
) -> Program:
    program, arguments = abstract_call(name, capacity, kernels, mesh, k, size)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled, schedule, new_kernels = compile_and_report(program.lower(*arguments))
    memory = compiled.memory_analysis()
    state_bytes = size_in_bytes(_state(capacity))
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Program(
        **asdict(schedule),
        name=name,
        total_bytes=capacity.footprint.weight_bytes
        + state_bytes
        + results
        + memory.temp_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        state_in_place=name == "score" or memory.alias_size_in_bytes >= state_bytes,
        buffers=len(jax.tree.leaves([compiled.args_info, compiled.out_info])),
        kernels=new_kernels,
    )


def _state(capacity: Capacity) -> Any:
    return capacity.footprint.state(*capacity.rows)
