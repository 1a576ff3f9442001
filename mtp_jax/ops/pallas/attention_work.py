"""How attention is shared out: a sequence's pages among KV splits, and the splits among programs.

Pages are dealt to the splits round-robin by position, and the number of splits depends on the model
alone. A work item is a range of one row's splits, which a program takes one after another.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import SMS

_MIN_SPLIT_PAGES = 2  # A row with no more pages than this gains less by splitting than it costs.


class WorkList(NamedTuple):
    """The work items of a decode, longest first. Those that are not needed come last.

    A short row is one item, which folds all of its splits into one result. A long row is several
    items, and has a result for each split.
    """

    rows: Int32[Array, " items"]
    splits: Int32[Array, "items 2"]  # The range of each item's splits, which may be empty.
    first_results: Int32[Array, " rows"]
    result_counts: Int32[Array, " rows"]

    @staticmethod
    def of(pages: Int32[Array, " rows"], splits: int, workers: int) -> "WorkList":
        """Share the rows' `pages` among `workers`, which is the number of items that run at once.

        A result is as large as a page, so a row is cut only if it has over twice a worker's share.
        """
        share = pages.sum() // workers + 1
        is_long = pages > 2 * share + _MIN_SPLIT_PAGES
        used = jnp.minimum(pages, splits)
        counts = jnp.minimum(used, jnp.where(is_long, 2 * pages // share, 1))
        result_counts = jnp.where(is_long, used, counts)

        row = jnp.arange(len(pages))
        size = pages // jnp.maximum(counts, 1)
        is_ahead = (size > size[:, None]) | (size == size[:, None]) & (row < row[:, None])
        firsts = (is_ahead * counts).sum(1)
        items = min(len(pages) + 2 * workers, len(pages) * splits)
        number = jnp.arange(items)[:, None] - firsts  # Its number among the items of each row.
        is_own = (number >= 0) & (number < counts)
        edges = [(number + end) * used // jnp.maximum(counts, 1) for end in (0, 1)]
        ranges = jnp.stack([(is_own * edge).sum(1) for edge in edges], axis=1)
        first_results = result_counts.cumsum() - result_counts
        return WorkList((is_own * row).sum(1), ranges, first_results, result_counts)


def most_results(rows: int, splits: int, workers: int) -> int:
    """The number of results that a `WorkList` can have."""
    return rows + min(rows, workers // 2) * (splits - 1)


def split_count(kv_heads: int) -> int:
    """One long sequence must occupy the whole GPU, with two programs for each split of a head."""
    return max(SMS // (2 * kv_heads), 1)


def page_count(
    start: Int32[Array, "*rows"], length: Int32[Array, "*rows"]
) -> Int32[Array, "*rows"]:
    """The pages that a row attends to. A padding row has none."""
    return jnp.where(length > 0, lax.div(start + length + BLOCK - 1, BLOCK), 0)


def pages_before(split: Array | int, pages: Int32[Array, ""], splits: int) -> Int32[Array, ""]:
    """Return how many of a sequence's pages go to the splits before this one."""
    return split * lax.div(pages, splits) + jnp.minimum(split, lax.rem(pages, splits))


def page_at(step: Int32[Array, ""], pages: Int32[Array, ""], splits: int) -> Int32[Array, ""]:
    """Return the page at `step` of a walk through all of the splits, one after another."""
    short = lax.div(pages, splits)
    long_splits = lax.rem(pages, splits)  # The first splits have one page more than the others.
    past_long = step - long_splits * (short + 1)
    offset = jnp.where(past_long < 0, step, past_long)
    size = jnp.where(past_long < 0, short + 1, short)
    split = jnp.where(past_long < 0, 0, long_splits) + lax.div(offset, size)
    return lax.rem(offset, size) * splits + split
