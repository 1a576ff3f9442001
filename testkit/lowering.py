"""Audits each kernel as Mosaic lowers it for a GPU, for faults that the interpreter cannot see.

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

from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.selfcheck.checks import bound

SHARED_SCRATCH = "its warpgroups share the scratch of a reduction across warps"
UNFENCED_WRITE = "the tensor cores or TMA read shared memory with no fence after a write"
UNFENCED_REUSE = "TMA overwrites shared memory with no fence after its last use"
UNFINISHED_STORE = "shared memory is reused or given up while TMA is still storing from it"
UNFINISHED_LOAD = "shared memory is read with no wait for the load that fills it"
NO_BARRIERS = "the barriers between the warps of a warpgroup are turned off"
FUSABLE = "the compiler may fuse a product into a sum, and so round differently in another kernel"

# Each of these kernels must reproduce the bits of another.
_MATCHED = {"delta_step", "delta_inputs", "delta_scan", "delta_norm", "attention", "join"}
_SUMS = {"arith.addf", "arith.subf", "vector.reduction", "vector.multi_reduction"}
_PASSED_ON = {
    *("arith.negf", "vector.broadcast", "vector.extract_strided_slice"),
    *("mosaic_gpu.broadcast_in_dim", "mosaic_gpu.layout_cast"),
}

_LOOPS = {"scf.for", "scf.while"}
_REDUCTION_BYTES = 16
_KINDS = {
    "mosaic_gpu.vector_load": "read",
    "memref.load": "read",
    "mosaic_gpu.vector_store": "written",
    "memref.store": "written",
    "mosaic_gpu.wgmma": "multiplying",
    "mosaic_gpu.async_load": "loading",
    "mosaic_gpu.async_store": "storing",
}


@dataclass(frozen=True)
class _Use:
    """An access to a whole allocation of shared memory. Ended scopes' addresses are reused."""

    kind: str
    place: range
    allocation: int | None = None
    barrier: int | None = None  # The address of the barriers that a TMA load signals.

    def overlaps(self, other):
        return self.place.start < other.place.stop and other.place.start < self.place.stop


@dataclass
class Audit:
    kernels: set[str] = field(default_factory=set)
    faults: set[tuple[str, str]] = field(default_factory=set)


@contextmanager
def audited():
    """Yield an `Audit` of the kernels that are lowered inside the block."""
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
        if any(use.kind == "storing" for use in _follow(launch, frozenset(), faults)):
            faults.add(UNFINISHED_STORE)
        if name in _MATCHED and any(map(_adds_a_product, _operations(launch))):
            faults.add(FUSABLE)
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


def _adds_a_product(op):
    def is_product(value):
        source = getattr(value.owner, "name", None)  # A loop's variable has no operation.
        if source in _PASSED_ON:
            return is_product(value.owner.operands[0])
        return source == "arith.mulf"

    return op.name in _SUMS and any(map(is_product, op.operands))


def _follow(op, pending, faults):
    """Return what may be pending after `op`: unfenced accesses, and TMA's loads and stores."""
    if op.regions:
        return _follow_regions(op, pending, faults)
    if op.name == "nvvm.fence.proxy":
        return frozenset(x for x in pending if x.kind not in ("read", "written"))
    if op.name == "nvvm.cp.async.bulk.wait_group" and op.attributes["group"].value == 0:
        return frozenset(x for x in pending if x.kind != "storing")
    if op.name == "nvvm.cp.async.wait.group":  # The loads of a card without TMA have no barrier.
        return frozenset(x for x in pending if x.kind != "loading")
    if op.name == "nvvm.mbarrier.try_wait.parity":
        barrier = _allocation(op.operands[0]).attributes["offset"].value
        return frozenset(x for x in pending if x.barrier != barrier)

    for use in _uses(op):
        met = {x.kind for x in pending if use.overlaps(x)}
        if use.kind in ("multiplying", "storing") and "written" in met:
            faults.add(UNFENCED_WRITE)
        if use.kind == "loading" and use.barrier is not None and met & {"read", "written"}:
            faults.add(UNFENCED_REUSE)
        if use.kind in ("loading", "written") and "storing" in met:
            faults.add(UNFINISHED_STORE)
        # A pipeline's last loads seem to outlive it, so only the same allocation counts here.
        loading = {x.allocation for x in pending if x.kind == "loading"}
        if use.kind in ("read", "multiplying") and use.allocation in loading:
            faults.add(UNFINISHED_LOAD)
        pending |= {use}
    return pending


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


def _uses(op):
    """Yield a `_Use` for each allocation of shared memory that `op` reads or writes."""
    if op.name == "vector.reduction":
        start = op.attributes["offset"].value
        yield _Use("written", range(start, start + _REDUCTION_BYTES))
    if op.name not in _KINDS:
        return
    shared = [x for x in op.operands if "address_space<workgroup>" in str(x.type)]
    barriers = [_allocation(x) for x in shared if "barrier" in str(x.type)]
    barrier = barriers[0].attributes["offset"].value if barriers else None
    for made in (_allocation(x) for x in shared if "barrier" not in str(x.type)):
        start = made.attributes["offset"].value
        size = math.prod(made.result.type.shape) * utils.bitwidth(made.result.type.element_type)
        place = range(start, start + size // 8)
        yield _Use(_KINDS[op.name], place, made.attributes["alias_id"].value, barrier)


def _allocation(value):
    """Follow views and pointers back to their allocation, through each one's first operand."""
    while value.owner.name != "mosaic_gpu.slice_smem":
        value = value.owner.operands[0]
    return value.owner
