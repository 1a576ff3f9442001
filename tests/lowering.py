"""Reads each kernel as Mosaic lowers it for a card, for faults that the interpreter cannot see.

The interpreter gives every scope fresh memory, knows nothing of the scratch that Mosaic allocates
itself, and treats a warpgroup as one thread. The lowered program has the real addresses.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import dialect_lowering, fragmented_array, utils
from jaxlib.mlir import ir

from mtp_jax.ops.checks import bound
from mtp_jax.ops.kernels import OPERATIONS, Kernels

SHARED_SCRATCH = "its warpgroups share the scratch of a reduction across warps"
UNFENCED_WRITE = "the tensor cores or TMA read shared memory with no fence after a write"
UNFENCED_REUSE = "TMA overwrites shared memory with no fence after its last use"
UNFINISHED_STORE = "shared memory is reused or given up while TMA is still storing from it"
NO_BARRIERS = "the barriers between the warps of a warpgroup are turned off"

_VIEWS = {"memref.subview", "memref.cast", "memref.transpose", "mosaic_gpu.with_transforms"}
_LOOPS = {"scf.for", "scf.while"}


@dataclass
class Audit:
    kernels: set[str] = field(default_factory=set)
    faults: set[tuple[str, str]] = field(default_factory=set)


@contextmanager
def audited():
    """Gives the kernels that are lowered meanwhile, and their faults."""
    audit = Audit()
    lower = dialect_lowering.lower_mgpu_dialect
    reduce = fragmented_array.FragmentedArray.reduce
    across_warps = []

    def watched_reduce(array, *arguments, **options):
        """Warps that combine their results have to wait for each other."""
        with mock.patch.object(
            utils, "warpgroup_barrier", wraps=utils.warpgroup_barrier
        ) as barrier:
            result = reduce(array, *arguments, **options)
        across_warps.append(barrier.called)
        return result

    def watched_lower(module, context, auto_barriers=True):
        name = ir.StringAttr(module.operation.attributes["sym_name"]).value
        launch = next(op for op in _operations(module.operation) if op.name == "gpu.launch")
        block = launch.opview.blockSizeX, launch.opview.blockSizeY, launch.opview.blockSizeZ
        threads = math.prod(size.owner.attributes["value"].value for size in block)
        faults = set() if auto_barriers else {NO_BARRIERS}
        if any(kind == "storing" for kind, _ in _follow(launch, frozenset(), faults)):
            faults.add(UNFINISHED_STORE)
        across_warps.clear()
        lower(module, context, auto_barriers=auto_barriers)
        if threads > utils.WARPGROUP_SIZE and any(across_warps):
            faults.add(SHARED_SCRATCH)
        audit.kernels.add(name)
        audit.faults.update((name, fault) for fault in faults)

    with (
        mock.patch.object(dialect_lowering, "lower_mgpu_dialect", watched_lower),
        mock.patch.object(fragmented_array.FragmentedArray, "reduce", watched_reduce),
    ):
        yield audit


def audit_case(case):
    run = jax.jit(bound(case, Kernels(OPERATIONS, gpu=True)))
    with audited() as audit:
        run.trace(*case.arrays).lower(lowering_platforms=("cuda",))
    return audit


def _operations(parent):
    for region in parent.regions:
        for block in region:
            for op in block:
                yield op.operation
                yield from _operations(op.operation)


def _follow(op, pending, faults):
    """What may be pending after `op`: unfenced reads and writes, and stores by TMA, with places."""
    if op.regions:
        return _follow_regions(op, pending, faults)
    if op.name == "nvvm.fence.proxy":
        return frozenset(entry for entry in pending if entry[0] == "storing")
    if op.name == "nvvm.cp.async.bulk.wait_group" and op.attributes["group"].value == 0:
        return frozenset(entry for entry in pending if entry[0] != "storing")

    for place in _places(op):
        met = {
            kind for kind, other in pending if place.start < other.stop and other.start < place.stop
        }
        if op.name in ("mosaic_gpu.wgmma", "mosaic_gpu.async_store") and "written" in met:
            faults.add(UNFENCED_WRITE)
        if op.name == "mosaic_gpu.async_load" and met & {"read", "written"}:
            faults.add(UNFENCED_REUSE)
        if (
            op.name == "mosaic_gpu.async_load" or _LEAVES.get(op.name) == "written"
        ) and "storing" in met:
            faults.add(UNFINISHED_STORE)
        if op.name in _LEAVES:
            pending |= {(_LEAVES[op.name], place)}
    return pending


_LEAVES = {
    "mosaic_gpu.vector_load": "read",
    "memref.load": "read",
    "mosaic_gpu.vector_store": "written",
    "memref.store": "written",
    "vector.reduction": "written",
    "mosaic_gpu.async_store": "storing",
}


def _follow_regions(op, pending, faults):
    """A loop may run no times or several, and any one branch may be taken."""

    def through(region, pending):
        for block in region:
            for inner in block:
                pending = _follow(inner.operation, pending, faults)
        return pending

    if op.name not in _LOOPS:
        return frozenset().union(*(through(region, pending) for region in op.regions))
    for region in [*op.regions] * 2:
        pending |= through(region, pending)
    return pending


def _places(op):
    """The bytes of each allocation in shared memory that `op` uses, barriers aside."""
    if op.name == "vector.reduction":
        start = op.attributes["offset"].value
        yield range(start, start + 16)
    for value in op.operands if op.name not in _VIEWS else ():
        if "address_space<workgroup>" not in str(value.type) or "barrier" in str(value.type):
            continue
        while value.owner.name in _VIEWS:
            value = value.owner.operands[0]
        assert value.owner.name == "mosaic_gpu.slice_smem", value.owner.name
        start = value.owner.attributes["offset"].value
        size = math.prod(value.type.shape) * utils.bitwidth(value.type.element_type) // 8
        yield range(start, start + size)
