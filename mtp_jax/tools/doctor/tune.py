"""Times the neighbours of each row of the kernels' tuning table, and prints better rows.

The search is bounded: it changes one field of a row at a time, and gives each row a fixed time.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

import jax
import numpy as np

from mtp_jax.engine.kernel_cases import (
    NEXT_DELTA,
    NEXT_HEADS,
    NEXT_PROJECTIONS,
    NEXT_ROUTER,
    ROUNDED,
)
from mtp_jax.errors import first_line
from mtp_jax.limits import BLOCK
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.pallas import tuning
from mtp_jax.ops.pallas.tuning import Entry, Tiling
from mtp_jax.ops.selfcheck import step_cases
from mtp_jax.ops.selfcheck.case import Case, Recipe
from mtp_jax.ops.selfcheck.checks import jitted
from mtp_jax.quant.fp8 import FP8
from mtp_jax.tools.doctor.kernels import seconds_per_call
from mtp_jax.tools.doctor.result import Result

_SECONDS_PER_ROW = 25  # After this, no further alternative is started.
_MIN_GAIN = 1.03  # A smaller gain may be noise.
_MATMUL = {"tokens": range(8, 257, 8), "width": (64, 128), "stages": range(2, 9)}
_ATTENTION = {"width": (64, 128, 256), "stages": range(1, 5)}
# The values that each field of a kernel's tiling may take. Its other fields are not searched.
_RANGES: dict[str, Mapping[str, Sequence[int]]] = {
    "linear": _MATMUL,
    "folded_linear": _MATMUL,
    "gated_linear": {"tokens": _MATMUL["tokens"], "stages": _MATMUL["stages"]},
    "experts": _MATMUL,
    "expert_choices": {"width": _MATMUL["width"], "stages": _MATMUL["stages"]},
    "delta_step": {"width": (32, 64, 128)},
    "decode_attention": _ATTENTION,
    "prefill_attention": _ATTENTION,
}


@dataclass(frozen=True)
class Target:
    """A kernel at one shape, with a case for each size at which to tune it. See `tuning.TABLE`."""

    kernel: str
    shape: tuple[int, ...]
    cases: Mapping[float, Recipe]


def _linears(
    inputs: int, widths: tuple[int, ...], *sizes: int, gated: int = 0
) -> dict[float, Recipe]:
    make = partial(step_cases.linears_case, kind=FP8, numerics=ROUNDED, gated=gated)
    return {size: partial(make, size, inputs, widths) for size in sizes}


def _mixture(tokens: int) -> Recipe:
    """The case adds three experts that other devices hold, which makes 512."""
    return partial(step_cases.mixture_case, tokens, NEXT_ROUTER, (509, 2048, 512), FP8, ROUNDED)


def _attention(window: int) -> Recipe:
    return partial(step_cases.attention_step_case, 32768, window, NEXT_HEADS, ROUNDED)


def _delta_step(rows: int) -> Recipe:
    return partial(step_cases.delta_step_case, rows, 4, NEXT_DELTA, ROUNDED)


TARGETS = (
    Target("expert_choices", (512, 2048, 512), {4: _mixture(4)}),
    Target("linear", (2048, sum(NEXT_PROJECTIONS)), _linears(2048, NEXT_PROJECTIONS, 4, 256, 8192)),
    Target("linear", (4096, 2048), _linears(4096, (2048,), 4, 256)),
    Target("experts", (512, 2048, 512), {5: _mixture(256), 160: _mixture(8192)}),
    Target("delta_step", (32,), {96: _delta_step(1), 66 * 32: _delta_step(64)}),
    Target("decode_attention", (2, 256), {3: _attention(4)}),
    Target("prefill_attention", (2, 256), {4: _attention(BLOCK)}),
    Target("folded_linear", (4096, 2048), _linears(4096, (2048,), 8192)),
    Target("gated_linear", (5120, 17408), _linears(5120, (), 4, 2048, gated=17408)),
)
"""The shapes of Qwen3-Next-80B, and that of Qwen3.6-27B's MLP. The most important come first."""


def alternatives(kernel: str, tiling: Tiling) -> list[Tiling]:
    """The tilings that differ from this one by a step in one field."""
    nearby = {
        "stages": (tiling.stages + 1, tiling.stages - 1),
        "width": (tiling.width * 2, tiling.width // 2),
        "tokens": (tiling.tokens * 2, tiling.tokens // 2),
    }
    found = [
        tiling._replace(**{name: value})
        for name, allowed in _RANGES[kernel].items()
        for value in nearby[name]
        if value in allowed
    ]
    if "tokens" in _RANGES[kernel]:
        found.append(tiling._replace(warpgroups=3 - tiling.warpgroups))
        return [one for one in found if one.tokens // one.warpgroups in range(8, 129, 8)]
    return found


def tune(
    target: Target, kernels: Kernels, measure: Callable[[Case, Kernels], float] = seconds_per_call
) -> Iterator[str | Result]:
    """Yield a result for each tiling that is tried, and then the rows that are worth adding.

    This is a task for a worker process.
    """
    better = {}
    for size, recipe in target.cases.items():
        row = tuning.row_for(target.kernel, size, target.shape)
        seconds = {}
        for message in _try_tilings(row, recipe(), kernels, measure):
            if isinstance(message, tuple):
                tiling, message = message
                seconds[tiling] = message.figures["seconds"]
            yield message
        best = min(seconds, key=seconds.__getitem__)
        if seconds[row.tiling] > _MIN_GAIN * seconds[best]:
            better[row.up_to] = best
    for row in _rows_to_add(target, better):
        yield Result("tune", "a row to put first in the table", "measured", f"{row!r},")


def _try_tilings(
    row: Entry, case: Case, kernels: Kernels, measure: Callable[[Case, Kernels], float]
) -> Iterator[str | Result | tuple[Tiling | None, Result]]:
    """Time the row's own tiling and then its neighbours. One that passes comes with its result."""
    deadline = time.monotonic() + _SECONDS_PER_ROW
    arrays = jax.device_put(case.arrays)

    def run() -> list[np.ndarray]:
        return case.live(jax.device_get(jitted(case, kernels)(*arrays)))

    expected = run()
    present = measure(case, kernels)
    yield row.tiling, _timed(f"{case}, as it is", present, present)
    for tiling in alternatives(row.kernel, row.tiling) if row.tiling else ():
        subject = f"{case}, {tiling}"
        yield subject
        if time.monotonic() > deadline:
            yield Result("tune", subject, "skipped", "this row's time was used up")
            continue
        with tuning.overriding(Entry(row.kernel, inf, tiling)):
            try:
                same = all(map(np.array_equal, run(), expected))
            except Exception as error:  # Mosaic has many ways to say that a tile does not fit.
                yield Result(
                    "tune", subject, "skipped", f"it did not run: {first_line(error):.200}"
                )
                continue
            seconds = measure(case, kernels) if same else inf
        if same:
            yield tiling, _timed(subject, seconds, present)
        else:
            yield Result("tune", subject, "FAILED", "it gives other bits than the present tiling")


def _timed(subject: str, seconds: float, present: float) -> Result:
    detail = f"{seconds * 1e6:,.1f} us, {present / seconds:.2f}x the present speed"
    return Result("tune", subject, "measured", detail, {"seconds": seconds})


def _rows_to_add(target: Target, better: Mapping[float, Tiling | None]) -> list[Entry]:
    """A row also matches smaller launches, so the present rows for those are repeated before it."""
    name = jax.devices()[0].device_kind
    card = match[0] if (match := re.search(r"[A-Z]+\d+", name)) else name
    limits = sorted({row.up_to for row in tuning.TABLE if row.kernel == target.kernel})
    rows = []
    for limit in (limit for limit in limits if limit <= max(better, default=0)):
        tiling = better.get(limit) or tuning.tiling_of(target.kernel, limit, target.shape)
        rows.append(Entry(target.kernel, limit, tiling, card, target.shape))
    return rows
