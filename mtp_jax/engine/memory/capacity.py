"""How many slots and pages the engine holds, and the padded sizes of its steps."""

import math
import os
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import jax

from mtp_jax.checkpoint.formats import FP8, expected_formats
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.options import MESH_SIZES, Options
from mtp_jax.errors import InputError
from mtp_jax.limits import BLOCK, MAX_DRAFTS, pages_for

_MIN_CPU_POOL = 256 << 20
_SHORTEST_CONTEXT = 2048  # Unless one is asked for, a shorter one counts as not fitting.
_MAX_ELEMENTS = 2**31 - 1  # In any array that a step writes, so that no 32-bit offset overflows.


class DoesNotFit(InputError):
    """The model needs more memory than there is."""


@dataclass(frozen=True)
class Capacity:
    """The counts leave out the scratch slot and the scratch page. Bytes are of one device."""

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
        """The slots, pages and snapshots of the state's arrays."""
        return self.slots + 1, self.pages + 1, self.snapshots

    @property
    def table_width(self) -> int:
        """Pages in a table. A window may reach past the limit; what it finds there is dropped."""
        return pages_for(self.max_model_len + MAX_DRAFTS)

    @property
    def parts(self) -> dict[str, int]:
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
    return sorted({bucket(1 << bit, most) for bit in range(most.bit_length() + 1)})


def blocks_per_step(options: Options, gpu: bool) -> int:
    return max((options.max_num_batched_tokens or (2048 if gpu else 512)) // BLOCK, 1)


def plan_capacity(options: Options, footprint: Footprint, gpu_bytes: int | None) -> Capacity:
    """Size the pool, for GPUs of which `gpu_bytes` each may be filled, or else for the host.

    With no `max_model_len`, the context is the model's own or what fits.
    """
    if (options.max_model_len or 0) > (context := footprint.config.context_length):
        raise InputError(
            f"max_model_len={options.max_model_len} exceeds the model's context of {context}"
        )
    capacity = _sized(options, footprint, gpu_bytes)
    if not capacity.fits:
        parts = ", ".join(
            f"{name} {size / 1e9:.1f}" for name, size in capacity.parts.items() if size
        )
        remedies = list(_remedies(options, capacity, gpu_bytes))
        raise DoesNotFit(
            f"with max_num_seqs={capacity.slots} and max_model_len={capacity.max_model_len} the "
            f"model needs {sum(capacity.parts.values()) / 1e9:.1f} GB a device ({parts}), and "
            f"there are {capacity.available_bytes / 1e9:.1f} GB; "
            + (f"it would fit with {', or '.join(remedies)}" if remedies else "no one change helps")
        )
    _refuse_overflow(capacity, options.most_drafts)
    return capacity


def _sized(options: Options, footprint: Footprint, gpu_bytes: int | None) -> Capacity:
    slots = options.max_num_seqs
    context = footprint.config.context_length
    blocks = blocks_per_step(options, gpu=gpu_bytes is not None)
    if gpu_bytes is None:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // footprint.devices
        workspace = 0
        pool = max(_MIN_CPU_POOL, footprint.weight_bytes // 4)
    else:
        available = gpu_bytes
        workspace = footprint.workspace_bytes(blocks * BLOCK, slots, options.most_drafts)
        pool = available - workspace - footprint.weight_bytes - footprint.slot_bytes * (slots + 1)

    room = min(pool // footprint.page_bytes, _MAX_ELEMENTS // _largest(footprint.unit_state.pages))
    room = max(room - 1, pages_for(_SHORTEST_CONTEXT + MAX_DRAFTS) * (not options.max_model_len))
    pages = options.num_gpu_blocks_override or room
    length = options.max_model_len or min(context, pages * BLOCK - MAX_DRAFTS)
    needed = pages_for(length + MAX_DRAFTS)
    if not options.num_gpu_blocks_override:
        pages = max(pages, needed)
        if not (options.enable_prefix_caching and gpu_bytes):  # A GPU's memory is ours already.
            pages = min(pages, needed * slots * (2 if options.enable_prefix_caching else 1))
    if pages < needed:
        raise InputError(
            f"max_model_len={length} needs {needed} pages; num_gpu_blocks_override={pages}"
        )
    capacity = Capacity(slots, pages, min(blocks, pages), length, footprint, workspace, available)
    if not options.enable_prefix_caching:
        return capacity
    # On a GPU snapshots displace pages, but never those of the longest request.
    kept = needed if gpu_bytes and not options.num_gpu_blocks_override else pages
    return _with_snapshots(capacity, kept, pool // 4 if gpu_bytes else pool, options)


def _with_snapshots(capacity: Capacity, kept_pages: int, usual: int, options: Options) -> Capacity:
    """Spend the bytes that were asked for; or else the `usual` ones, as far as they are spare."""
    footprint = capacity.footprint
    least = replace(capacity, pages=kept_pages)
    budget = options.prefix_cache_memory_bytes or min(usual, least.spare_bytes)
    indexable = _MAX_ELEMENTS // _largest(footprint.unit_state.slots.recurrence) - least.slots - 1
    count = min(budget // footprint.snapshot_bytes, capacity.pages, indexable)
    least = replace(least, snapshots=max(count, 0))
    pages = kept_pages + max(least.spare_bytes, 0) // footprint.page_bytes
    return replace(least, pages=min(pages, capacity.pages))


def _remedies(options: Options, capacity: Capacity, gpu_bytes: int | None) -> Iterator[str]:
    footprint = capacity.footprint

    def fits(footprint: Footprint = footprint, **changes: int) -> bool:
        with suppress(ValueError):
            return _sized(replace(options, **changes), footprint, gpu_bytes).fits  # type: ignore[arg-type]
        return False

    for name, least, now in (
        ("max_model_len", BLOCK, capacity.max_model_len),
        ("max_num_seqs", 1, capacity.slots),
        ("max_num_batched_tokens", BLOCK, options.max_num_batched_tokens or 0),
    ):
        values = range(least, now, least)
        if count := bisect(values, False, key=lambda x, name=name: not fits(**{name: x})):  # type: ignore[misc]
            yield f"{name}={values[count - 1]}"
    if options.prefix_cache_memory_bytes and fits(prefix_cache_memory_bytes=1):
        yield "a lower prefix_cache_memory_bytes"
    for devices in MESH_SIZES if gpu_bytes is not None else ():
        if devices > footprint.devices and fits(replace(footprint, devices=devices)):
            yield f"tensor_parallel_size={devices}"
            break
    if FP8 not in footprint.formats.values():
        quantised = expected_formats(replace(footprint.config, unquantised=frozenset()), "bfloat16")
        if fits(replace(footprint, formats=quantised)):
            yield "an FP8 checkpoint"


def _largest(tree: object) -> int:
    return max((math.prod(leaf.shape) for leaf in jax.tree.leaves(tree)), default=1)


def _refuse_overflow(capacity: Capacity, k: int) -> None:
    footprint = capacity.footprint
    per_slot = max(_largest(footprint.unit_state.slots), footprint.request_width(k))
    per_page = _largest(footprint.unit_state.pages)
    for name, value, most in (
        ("max_num_seqs", capacity.slots, _MAX_ELEMENTS // per_slot - 1),
        ("max_model_len", capacity.max_model_len, (_MAX_ELEMENTS // per_page - 2) * BLOCK),
        ("num_gpu_blocks_override", capacity.pages, _MAX_ELEMENTS // per_page - 1),
        (
            "max_num_batched_tokens",
            capacity.blocks_per_step * BLOCK,
            _MAX_ELEMENTS // (8 * footprint.token_width),  # With room for terms and for padding.
        ),
    ):
        if value > most:
            raise InputError(f"{name}={value} would overflow a 32-bit index; the most is {most}")
