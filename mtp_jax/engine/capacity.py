"""How many slots and pages the engine holds, and the padded sizes of its steps."""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from mtp_jax.engine.limits import MAX_DRAFTS, pages_for
from mtp_jax.engine.options import Options
from mtp_jax.engine.state import Setup, empty_state
from mtp_jax.model.network import Weights
from mtp_jax.ops import BLOCK

_MIN_CPU_POOL = 256 << 20
_GPU_WORKSPACE = 0.1  # The share of the memory budget that is left for a step's temporaries.


@dataclass(frozen=True)
class Capacity:
    """The counts leave out the scratch slot and the scratch page."""

    slots: int
    pages: int
    blocks_per_step: int
    max_model_len: int

    @property
    def table_width(self) -> int:
        """Pages in a table. A window may reach past the limit; what it finds there is dropped."""
        return pages_for(self.max_model_len + MAX_DRAFTS)


def bucket(count: int, most: int) -> int:
    """The padded size that holds `count`: a power of two, or `most`."""
    return min(1 << (count - 1).bit_length(), most)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def plan_capacity(options: Options, setup: Setup, weights: Weights) -> Capacity:
    """Size the pool. With no `max_model_len`, the context is the model's own or what fits."""
    one = jax.eval_shape(partial(empty_state, setup, 1, 1))
    page_bytes, weight_bytes = max(size_in_bytes(one.pages), 1), size_in_bytes(weights)
    fixed = weight_bytes + size_in_bytes(one.slots) * (options.max_num_seqs + 1)
    device = jax.devices()[0].memory_stats()
    if device and "bytes_limit" in device:
        memory = int(device["bytes_limit"] * options.gpu_memory_utilization * (1 - _GPU_WORKSPACE))
        pages = (memory - fixed) // page_bytes
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        pages = max(_MIN_CPU_POOL, weight_bytes // 4) // page_bytes

    pages = options.num_gpu_blocks_override or pages
    length = options.max_model_len or min(
        setup.config.context_length, max(pages, 1) * BLOCK - MAX_DRAFTS
    )
    needed = pages_for(length + MAX_DRAFTS)
    if not options.num_gpu_blocks_override:
        pages = min(max(pages, needed), needed * options.max_num_seqs)
    if pages < needed:
        raise ValueError(
            f"max_model_len={length} needs {needed} pages; num_gpu_blocks_override={pages}"
        )
    if (total := fixed + (pages + 1) * page_bytes) > memory:
        raise ValueError(
            f"the weights, max_num_seqs={options.max_num_seqs} and max_model_len={length} need "
            f"{total / 1e9:.1f} GB, and there are {memory / 1e9:.1f} GB"
        )
    budget = options.max_num_batched_tokens or (2048 if device else 512)
    return Capacity(options.max_num_seqs, pages, max(min(budget // BLOCK, pages), 1), length)
