"""How many slots and KV pages the engine holds, and the sizes to which its steps are padded.

A slot holds one running sequence's recurrent state. A snapshot is a copy of such a state, which
the prefix cache keeps beside the pages of a prefix.
"""

import math
import os
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

from mtp_jax.checkpoint.formats import formats_if_quantized
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.options import MESH_SIZES, Options
from mtp_jax.errors import InputError
from mtp_jax.limits import BLOCK, pages_for
from mtp_jax.quant.registry import TYPICAL_FORMATS

_CPU_STEP_TOKENS = 512
_GPU_STEP_TOKENS = 2048, 4096, 8192  # A step reads every expert, so a larger one is faster.
_MIN_CPU_POOL = 256 << 20
_CPU_PAGES_PER_SLOT = 8  # With fewer, a full batch of short chats would keep being preempted.
# Unless the user sets max_model_len, a model with room for less context than this does not fit.
_MIN_CONTEXT = 2048
# XLA and Mosaic compute addresses in 64 bits, but an index along one axis has only 32. TMA merges
# the leading axes of the pool and the state into one, so this limits their rows. A step may flatten
# one of its temporaries altogether, so it limits their elements.
_MAX_INDEX = 2**31 - 1


class DoesNotFit(InputError):
    """The model needs more memory than there is."""


@dataclass(frozen=True)
class Capacity:
    """The engine's sizes. Counts leave out the scratch slot and page, and bytes are per device."""

    slots: int
    pages: int
    blocks_per_step: int
    max_model_len: int
    footprint: Footprint
    workspace_bytes: int
    available_bytes: int
    snapshots: int = 0

    @property
    def rows(self) -> tuple[int, int, int]:
        """The slots, pages and snapshots in the state's arrays, including the scratch ones."""
        return self.slots + 1, self.pages + 1, self.snapshots

    @property
    def table_width(self) -> int:
        """The length of a page table. It has room for drafts beyond `max_model_len`."""
        return pages_for(self.max_model_len + self.footprint.drafting.room)

    @property
    def parts(self) -> dict[str, int]:
        """The bytes that each use of memory takes."""
        return {
            "weights": self.footprint.weight_bytes,
            "recurrent state": self.footprint.slot_bytes * (self.slots + 1),
            "KV pool": self.footprint.page_bytes * (self.pages + 1),
            "snapshots": self.footprint.snapshot_bytes * self.snapshots,
            "workspace": self.workspace_bytes,
        }

    @property
    def spare_bytes(self) -> int:
        return self.available_bytes - sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0


def bucket(count: int, most: int) -> int:
    """The padded size that holds `count`: a power of two, or `most`."""
    return min(1 << (count - 1).bit_length(), most)


def buckets(most: int) -> list[int]:
    """Every size that `bucket` can return."""
    return sorted({bucket(1 << bit, most) for bit in range(most.bit_length() + 1)})


def blocks_per_step(options: Options, gpu: bool) -> int:
    """The most prompt blocks that one prefill step takes, if there is memory enough."""
    tokens = options.max_num_batched_tokens or (_GPU_STEP_TOKENS[-1] if gpu else _CPU_STEP_TOKENS)
    return max(tokens // BLOCK, 1)


def plan_capacity(options: Options, footprint: Footprint, gpu_bytes: int | None) -> Capacity:
    """Size the engine for GPUs with `gpu_bytes` each to fill, or for the host if that is None.

    Without `max_model_len`, the context is the model's own, or as much of it as fits.
    """
    context = footprint.config.context_length
    if options.max_model_len and options.max_model_len > context:
        raise InputError(
            f"max_model_len={options.max_model_len} exceeds the model's context of {context}"
        )
    capacity = _size(options, footprint, gpu_bytes)
    if not capacity.fits:
        raise DoesNotFit(_explain_shortfall(options, capacity, gpu_bytes))
    _refuse_overflow(capacity, footprint.most_drafts(options.drafts))
    return capacity


def _size(options: Options, footprint: Footprint, gpu_bytes: int | None) -> Capacity:
    """The capacity that the options ask for, whether or not it fits.

    By default a GPU's prefill step is the largest that costs at most a quarter of the KV pool, and
    does not shorten the context.
    """
    if options.max_num_batched_tokens or gpu_bytes is None:
        return _size_for_step(blocks_per_step(options, gpu=False), options, footprint, gpu_bytes)
    smallest, *larger = (
        _size_for_step(tokens // BLOCK, options, footprint, gpu_bytes)
        for tokens in _GPU_STEP_TOKENS
    )
    pool_bytes = smallest.parts["KV pool"] + smallest.parts["snapshots"] + smallest.spare_bytes
    affordable = (
        one
        for one in reversed(larger)
        if one.workspace_bytes - smallest.workspace_bytes <= pool_bytes // 4
        if one.fits and one.max_model_len == smallest.max_model_len
    )
    return next(affordable, smallest)


def _size_for_step(
    blocks: int, options: Options, footprint: Footprint, gpu_bytes: int | None
) -> Capacity:
    slots = options.max_num_seqs
    if gpu_bytes is None:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // footprint.devices
        workspace = 0
        for_the_slots = min(slots * _CPU_PAGES_PER_SLOT * footprint.page_bytes, available // 4)
        pool_bytes = max(_MIN_CPU_POOL, footprint.weight_bytes // 4, for_the_slots)
    else:
        available = gpu_bytes
        workspace = footprint.workspace_bytes(
            blocks * BLOCK, slots, footprint.most_drafts(options.drafts)
        )
        slot_bytes = footprint.slot_bytes * (slots + 1)
        pool_bytes = available - workspace - footprint.weight_bytes - slot_bytes

    pages = options.num_gpu_blocks_override or _pages_within(pool_bytes, options, footprint)
    longest = min(footprint.config.context_length, pages * BLOCK - footprint.drafting.room)
    length = options.max_model_len or longest
    needed = pages_for(length + footprint.drafting.room)
    if not options.num_gpu_blocks_override:
        pages = max(pages, needed)
        # Only the prefix cache can use more pages than the slots can fill. On a GPU it may have
        # them all, since JAX has reserved that memory anyway.
        if not options.enable_prefix_caching:
            pages = min(pages, needed * slots)
        elif not gpu_bytes:
            pages = min(pages, 2 * needed * slots)
    if pages < needed:
        raise InputError(
            f"max_model_len={length} needs {needed} pages; num_gpu_blocks_override={pages}"
        )
    capacity = Capacity(slots, pages, min(blocks, pages), length, footprint, workspace, available)
    if not options.enable_prefix_caching:
        return capacity
    # On a GPU snapshots displace pages, but never those that the longest request needs.
    kept_pages = needed if gpu_bytes and not options.num_gpu_blocks_override else pages
    default_bytes = pool_bytes // 4 if gpu_bytes else pool_bytes
    return _with_snapshots(capacity, kept_pages, default_bytes, options)


def _pages_within(pool_bytes: int, options: Options, footprint: Footprint) -> int:
    """The pages that a pool holds beside the scratch page, or the fewest that are worth having."""
    indexable = _MAX_INDEX // _most_rows(footprint.unit_state.pools)
    pages = min(pool_bytes // footprint.page_bytes, indexable) - 1
    fewest = 0 if options.max_model_len else pages_for(_MIN_CONTEXT + footprint.drafting.room)
    return max(pages, fewest)


def _with_snapshots(
    capacity: Capacity, kept_pages: int, default_bytes: int, options: Options
) -> Capacity:
    """Add the prefix cache's snapshots, giving up pages for them down to `kept_pages`.

    They get `prefix_cache_memory_bytes`, or else as much of `default_bytes` as can be spared.
    """
    footprint = capacity.footprint
    smallest = replace(capacity, pages=kept_pages)
    budget = options.prefix_cache_memory_bytes or min(default_bytes, smallest.spare_bytes)
    per_snapshot = _most_rows(footprint.unit_state.slots.recurrence)
    indexable = _MAX_INDEX // per_snapshot - capacity.slots - 1
    count = min(budget // footprint.snapshot_bytes, capacity.pages, indexable)
    smallest = replace(smallest, snapshots=max(count, 0))
    pages = kept_pages + max(smallest.spare_bytes, 0) // footprint.page_bytes
    return replace(smallest, pages=min(pages, capacity.pages))


def _explain_shortfall(options: Options, capacity: Capacity, gpu_bytes: int | None) -> str:
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in capacity.parts.items() if size)
    remedies = ", or ".join(_remedies(options, capacity, gpu_bytes))
    advice = f"it would fit with {remedies}" if remedies else "no single change would make it fit"
    return (
        f"with max_num_seqs={capacity.slots} and max_model_len={capacity.max_model_len} the "
        f"model needs {sum(capacity.parts.values()) / 1e9:.1f} GB a device ({parts}), and "
        f"there are {capacity.available_bytes / 1e9:.1f} GB; {advice}"
    )


def _remedies(options: Options, capacity: Capacity, gpu_bytes: int | None) -> Iterator[str]:
    """The changes that would each be enough to make the model fit."""
    footprint = capacity.footprint

    def fits(footprint: Footprint = footprint, **changes: Any) -> bool:
        try:
            return _size(replace(options, **changes), footprint, gpu_bytes).fits
        except InputError:  # The change is not allowed, as with a mesh that does not divide heads.
            return False

    def largest_that_fits(name: str, step: int, current: int) -> int | None:
        values = range(step, current, step)
        count = bisect(values, False, key=lambda value: not fits(footprint, **{name: value}))
        return values[count - 1] if count else None

    for name, step, current in (
        ("max_model_len", BLOCK, capacity.max_model_len),
        ("max_num_seqs", 1, capacity.slots),
        ("max_num_batched_tokens", BLOCK, options.max_num_batched_tokens or 0),
    ):
        if value := largest_that_fits(name, step, current):
            yield f"{name}={value}"
    if options.prefix_cache_memory_bytes and fits(prefix_cache_memory_bytes=1):
        yield "a lower prefix_cache_memory_bytes"
    if gpu_bytes is not None:
        for devices in MESH_SIZES:
            if devices > footprint.devices and fits(replace(footprint, devices=devices)):
                yield f"tensor_parallel_size={devices}"
                break
    for quantized in TYPICAL_FORMATS:
        if fits(replace(footprint, formats=formats_if_quantized(footprint.config, quantized))):
            yield f"an {quantized.label} checkpoint"
            break


def _most_rows(tree: object) -> int:
    """The most rows in any array of a pytree, counted over all axes but the last. At least 1."""
    return max(1, *(math.prod(leaf.shape[:-1]) for leaf in jax.tree.leaves(tree)))


def _refuse_overflow(capacity: Capacity, k: int) -> None:
    """Refuse sizes at which some index could exceed `_MAX_INDEX`."""
    footprint = capacity.footprint
    per_slot = max(_most_rows(footprint.unit_state.slots), footprint.request_width(k))
    per_page = _most_rows(footprint.unit_state.pools)
    per_token = 8 * footprint.token_width  # This leaves room for bfloat16 terms and for padding.
    for name, value, most in (
        ("max_num_seqs", capacity.slots, _MAX_INDEX // per_slot - 1),
        ("max_model_len", capacity.max_model_len, (_MAX_INDEX // per_page - 2) * BLOCK),
        ("num_gpu_blocks_override", capacity.pages, _MAX_INDEX // per_page - 1),
        ("max_num_batched_tokens", capacity.blocks_per_step * BLOCK, _MAX_INDEX // per_token),
    ):
        if value > most:
            raise InputError(f"{name}={value} would overflow a 32-bit index; the most is {most}")
