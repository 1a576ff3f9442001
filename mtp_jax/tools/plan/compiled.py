"""Compiles the engine's programs from shapes alone, and reports their memory and launches."""

from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mtp_jax.checkpoint.place import weight_specs, whole_shape
from mtp_jax.engine.memory.capacity import Capacity
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.rows import DecodeBatch, PrefillBatch
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import state_specs
from mtp_jax.limits import BLOCK
from mtp_jax.model.stacks import stacked_shapes
from mtp_jax.ops.kernels import Kernels
from mtp_jax.quant.storage import size_in_bytes
from mtp_jax.tools.plan.deviceless import KernelResources, compile_and_report
from mtp_jax.tools.plan.thunks import LaunchCounts

PROGRAMS = ("prefill", "decode", "score")
"""`score` is the program that computes the log-probabilities of one block of a prompt."""


@dataclass(frozen=True)
class ProgramReport(LaunchCounts):
    """What the compiler says about one program. Sizes are in bytes per device."""

    name: str
    total_bytes: int
    temporary_bytes: int
    state_in_place: bool
    buffers: int  # The arguments and results of one call, which the host handles one by one.
    kernels: list[KernelResources]  # Only those that no earlier program in this process used.


def abstract_call(
    name: str, capacity: Capacity, kernels: Kernels, mesh: Mesh, k: int, size: int = 0
) -> tuple[Any, tuple[Any, ...]]:
    """Return one of `PROGRAMS` and its arguments, in which shapes stand in for the arrays.

    `size` is the number of sequences in a decode or of blocks in a prefill. The default is the
    largest that `capacity` allows.
    """
    footprint = capacity.footprint
    setup = Setup(
        footprint.shard,
        footprint.dtype,
        kernels,
        mesh if mesh.size > 1 else None,
        footprint.drafting,
    )

    def replicated(*shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    weight_shards = stacked_shapes(footprint.weights, kernels) | footprint.drafter_params
    weights = _global_shapes(weight_shards, weight_specs(weight_shards), mesh)
    if name == "score":
        hidden = replicated(BLOCK, setup.config.hidden_size, dtype=jnp.float32)
        return jitted.block_scores, (setup, weights, hidden, replicated(BLOCK))

    state = _global_shapes(state_shard(capacity), state_specs(), mesh)
    if name == "decode":
        rows = size or capacity.slots
        decode_batch = DecodeBatch(
            replicated(rows, DecodeBatch.SCRIPT + k + capacity.table_width), k
        )
        return jitted.decode, (setup, weights, state, decode_batch)

    blocks = size or capacity.blocks_per_step
    prefill_batch = PrefillBatch(
        tokens=replicated(blocks, BLOCK),
        slots=replicated(blocks),
        tables=replicated(blocks, capacity.table_width),
        starts=replicated(blocks),
        lengths=replicated(blocks),
        last=replicated(blocks, dtype=bool),
        snapshots=replicated(blocks),
        resumed=replicated(blocks, dtype=bool),
        resumed_token=replicated(blocks),
    )
    return jitted.prefill, (setup, weights, state, prefill_batch)


def compile_program(
    name: str, capacity: Capacity, kernels: Kernels, mesh: Mesh, k: int, size: int = 0
) -> ProgramReport:
    """Compile a program for the cards of `mesh`. The arguments are those of `abstract_call`."""
    program, arguments = abstract_call(name, capacity, kernels, mesh, k, size)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled, counts, new_kernels = compile_and_report(program.lower(*arguments))
    memory = compiled.memory_analysis()
    state_bytes = size_in_bytes(state_shard(capacity))
    resident_bytes = capacity.footprint.weight_bytes + state_bytes
    result_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return ProgramReport(
        **asdict(counts),
        name=name,
        total_bytes=resident_bytes + result_bytes + memory.temp_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        state_in_place=name == "score" or memory.alias_size_in_bytes >= state_bytes,
        buffers=len(jax.tree.leaves([compiled.args_info, compiled.out_info])),
        kernels=new_kernels,
    )


def state_shard(capacity: Capacity) -> Any:
    """Return the shapes of the engine's state on one device."""
    return capacity.footprint.state(*capacity.rows)


def _global_shapes(shards: Any, specs: Any, mesh: Mesh) -> Any:
    """Turn a tree of per-device shapes into the shapes of whole arrays, sharded over `mesh`.

    Each partition spec in `specs` applies to a whole subtree of `shards`.
    """

    def global_subtree(spec: jax.P, subtree: Any) -> Any:
        sharding = jax.NamedSharding(mesh, spec)

        def global_leaf(shard: Any) -> jax.ShapeDtypeStruct:
            shape = whole_shape(shard.shape, spec, mesh.size)
            return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=sharding)

        return jax.tree.map(global_leaf, subtree)

    return jax.tree.map(global_subtree, specs, shards)
