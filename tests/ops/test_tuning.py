"""The tuning table, what its tiles make a GPU read, and the search for better rows."""

from functools import partial
from math import inf

import jax
import numpy as np
import pytest

from mtp_jax.engine.kernel_cases import ROUNDED
from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.ops import SMS
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.pallas import tuning
from mtp_jax.ops.pallas.attention_work import WorkList, most_results
from mtp_jax.ops.pallas.tuning import Entry, Tiling
from mtp_jax.ops.selfcheck import step_cases
from mtp_jax.ops.tiles import Tiles
from mtp_jax.quant.fp8 import FP8
from mtp_jax.tools.doctor import tune
from mtp_jax.tools.doctor.result import Result


def test_a_row_applies_to_its_own_card_and_shape_alone():
    usual = tuning.tiling_of("linear", 4, (64, 64))
    own = Tiling(8, 128)
    with tuning.overriding(Entry("linear", 8, own, "H200", (64, 64)), card="NVIDIA H200"):
        assert tuning.tiling_of("linear", 4, (64, 64)) == own
        assert tuning.tiling_of("linear", 4, (64, 128)) == usual
        assert tuning.tiling_of("linear", 9, (64, 64)) != own
        with tuning.overriding(card="NVIDIA H100 80GB HBM3"):
            assert tuning.tiling_of("linear", 4, (64, 64)) == usual


@pytest.mark.parametrize(
    "tokens", [256, 1024, 8192], ids=["256 requests", "with drafts", "prefill"]
)
def test_the_80b_reads_each_chosen_expert_little_more_than_once(tokens):
    """Each tile in use reads its whole expert."""
    chosen = np.random.default_rng(0).random((tokens, 512)).argsort(1)[:, :10]
    height = tuning.tiling_of("experts", chosen.size / 512, (512, 2048, 512)).tokens
    tiles = jax.jit(Tiles.of, static_argnums=(2, 3))(chosen, chosen >= 0, 512, height)
    assert 1 <= (np.asarray(tiles.experts) >= 0).sum() / len(np.unique(chosen)) <= 1.3


def test_the_work_list_has_each_split_once_and_few_empty_items():
    splits = 33
    workers = SMS // 2
    make = jax.jit(partial(WorkList.of, splits=splits, workers=workers))
    rng = np.random.default_rng(0)
    for _ in range(200):
        live = rng.integers(1, 65)
        pages = rng.lognormal(rng.uniform(0, 6), rng.uniform(0, 2), 64).clip(1, 4096).astype("i4")
        pages[live:] = 0
        work = jax.device_get(make(pages))
        listed = [
            (row, s) for row, ends in zip(work.rows, work.splits, strict=True) for s in range(*ends)
        ]
        assert sorted(listed) == [
            (row, s) for row in range(64) for s in range(min(pages[row], splits))
        ]
        items = np.bincount(work.rows[work.splits[:, 0] < work.splits[:, 1]], minlength=64)
        assert (
            work.result_counts.tolist()
            == np.where(items > 1, pages.clip(0, splits), items).tolist()
        )
        assert work.result_counts.sum() <= most_results(64, splits, workers)
        assert (pages / np.maximum(items, 1)).max() <= max(
            2 * pages.sum() / workers + 4, pages.max() / splits
        )
    assert len(work.rows) == 64 + 2 * workers


def test_every_target_has_something_to_try():
    for target in tune.TARGETS:
        for size in target.cases:
            tiling = tuning.tiling_of(target.kernel, size, target.shape)
            assert 1 <= len(tune.alternatives(target.kernel, tiling)) <= 7


@pytest.mark.hopper
def test_tuning_prints_the_fastest_tiling_that_keeps_the_bits(monkeypatch):
    """The times are made up. The fastest tiling is made to give other bits."""
    if reason := machine_unsupported_reason():
        pytest.skip(f"the kernels need {reason}")
    from mtp_jax.ops.pallas import matmul

    shape = (128, 64)
    now = partial(tuning.tiling_of, "linear", 16, shape)
    present = now()
    faster, wrong, unfit = (present._replace(stages=count) for count in (2, 3, 4))
    monkeypatch.setattr(tune, "alternatives", lambda *_: [wrong, unfit, faster])
    monkeypatch.setattr(tune, "_SECONDS_PER_ROW", inf)

    def linears(x, *arguments, kernel=matmul.linears, **options):
        if now() == unfit:
            raise ValueError("too much shared memory")
        return kernel(x * (1.1 if now() == wrong else 1), *arguments, **options)

    monkeypatch.setattr(matmul, "linears", linears)
    case = partial(step_cases.linears_case, 16, 128, (64,), FP8, ROUNDED)
    seconds = {present: 3, faster: 2, wrong: 1}
    target = tune.Target("linear", shape, {16: case})
    messages = tune.tune(target, Kernels(OPERATIONS), lambda *_: seconds[now()])
    results = [message for message in messages if isinstance(message, Result)]
    assert [x.status for x in results[:4]] == ["measured", "FAILED", "skipped", "measured"]
    smaller = tuning.tiling_of("linear", 8, shape)
    rows = [Entry("linear", 8, smaller, "cpu", shape), Entry("linear", 16, faster, "cpu", shape)]
    assert [result.detail for result in results[4:]] == [f"{row!r}," for row in rows]
