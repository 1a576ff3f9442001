"""Which checks run on this machine, and in what order.

The parent process never starts JAX, so it holds none of a card's memory. Even the plan is made in a
child.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.config import parse_config
from mtp_jax.engine.kernel_selection import (
    machine_unsupported_reason,
    native_unsupported_reason,
    start_up_cases,
)
from mtp_jax.engine.memory.capacity import Capacity, plan_capacity
from mtp_jax.engine.memory.devices import card_bytes, claim_gpu_memory, gpu_bytes, make_mesh
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.options import Options
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.native.build import instructions
from mtp_jax.ops.selfcheck.cases import Recipe
from mtp_jax.tools.doctor import kernels, model, promise
from mtp_jax.tools.doctor.result import Result, judged
from mtp_jax.tools.doctor.workers import Stage, Task, run_stage

CHECKS = "promise", "start-up", "twin", "perplexity", "acceptance", "time"
"""The most important first."""
OF_A_CHECKPOINT = "perplexity", "acceptance"

_MOST_WORKERS = 16
_HOST_BYTES = 3 << 30  # For each worker, as are the next two.
_CONTEXT_BYTES = 1 << 30  # What CUDA takes of the card, outside JAX's share.
_LEAST_GPU_BYTES = 4 << 30


@dataclass(frozen=True)
class Request:
    """What the user asked for. Each child that needs a drafter makes its own."""

    engine: dict[str, Any]
    checks: frozenset[str]
    jobs: int | None = None
    make_drafter: Callable[[], Any] | None = None

    def options(self) -> dict[str, Any]:
        return self.engine | ({"drafter": self.make_drafter()} if self.make_drafter else {})


@dataclass(frozen=True)
class Plan:
    about: dict[str, str]
    known: list[Result]  # What needed no check of its own.
    stages: list[Stage]


def plan_in_a_child(request: Request) -> Plan:
    """Raises the user's mistakes. If JAX itself cannot start, the plan holds that one failure."""
    task = Task(
        "start-up", "JAX and the devices", partial(_plan_or_mistake, request), timeout=math.inf
    )
    (answer,) = run_stage(Stage([task]))
    if isinstance(answer, ValueError):
        raise answer
    if isinstance(answer, Result):
        return Plan({"device": "unknown", "jax": jax.__version__}, [answer], [])
    return answer


def results_of(plan: Plan) -> Iterator[Result]:
    yield from plan.known
    for stage in plan.stages:
        yield from promise.compared(run_stage(stage))


def _plan_or_mistake(request: Request) -> Iterator[Plan | ValueError]:
    try:
        options = Options(**request.options())
        claim_gpu_memory(options.gpu_memory_utilization)
        make_mesh(options.tensor_parallel_size)
        if options.model is not None and request.checks & {"promise", *OF_A_CHECKPOINT}:
            _refuse_a_bad_checkpoint(options)
    except ValueError as error:
        yield ValueError(str(error))
    else:
        yield make_plan(request, options)


def _refuse_a_bad_checkpoint(options: Options) -> None:
    """Its turn comes late, and a mistake in its name should show at once."""
    random = options.load_format == "dummy"
    folder = find_folder(options.model, weights=not random)
    config = read_config(folder, options.hf_overrides)
    if not random:
        Checkpoint.check(folder, config, options.dtype, options.needs_head)


def make_plan(request: Request, options: Options) -> Plan:
    obstacle = (
        "kernels other than 'xla'" if options.kernels == "xla" else machine_unsupported_reason()
    )
    for_machine = _for_a_gpu if jax.default_backend() == "gpu" else _for_a_cpu
    known, shared, timings = for_machine(options, obstacle)
    if obstacle:
        known.append(Result("twin", "the kernels", "skipped", f"they need {obstacle}"))

    def chosen(checks: Iterable[Any]) -> list[Any]:
        return [one for one in checks if one.check in request.checks]

    stages = [
        replace(shared, tasks=chosen(shared.tasks), workers=request.jobs or shared.workers),
        Stage(_checkpoint_tasks(request)),
        Stage(chosen(timings), gpu_share=shared.gpu_share),  # Nothing may run beside a timing.
    ]
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    return Plan(about, chosen(known), stages)


def _for_a_gpu(options: Options, obstacle: str | None) -> tuple[list[Result], Stage, list[Task]]:
    """What is known already, the checks that may run side by side, and the timings."""
    forms = Kernels(frozenset() if obstacle else OPERATIONS, gpu=True)
    capacity = built_in_capacity(options)
    workers, share = _sharing_the_card(capacity, options)
    settings = promise.built_in_options(options, gpu=True)
    # The start-up cases are tasks of their own, so the engine need not repeat them.
    settings |= {"kernels": "xla" if obstacle else "pallas", "gpu_memory_utilization": share}
    name = "random weights at Qwen3-Next-80B's widths"
    start_up = [] if obstacle else start_up_cases(capacity.footprint)
    tasks = [
        *_promises(name, settings, promise.variants(options, gpu=True)),
        *_each("start-up", start_up, kernels.against_twin, forms),
        *_each("twin", kernels.REAL, kernels.against_twin, forms),
    ]
    known = []
    if obstacle:
        detail = f"XLA's forms would run, which break the promise; the kernels need {obstacle}"
        known.append(judged("start-up", "the kernels", False, detail))
    timings = _each("time", kernels.TIMED, kernels.against_floor, forms)
    return known, Stage(tasks, workers, share), timings


def _for_a_cpu(options: Options, obstacle: str | None) -> tuple[list[Result], Stage, list[Task]]:
    """As `_for_a_gpu`. Only the twins are interpreted; the rest runs as the CPU generates."""
    xla = options.kernels == "xla"
    in_use = Kernels(native=not xla and not native_unsupported_reason())
    settings = promise.built_in_options(options, gpu=False) | {"kernels": "xla" if xla else "auto"}
    tasks = [
        *_promises("the demo", settings, promise.variants(options, gpu=False)),
        *_each(
            "twin", [] if obstacle else kernels.SMALL, kernels.against_twin, Kernels(OPERATIONS)
        ),
        *_each("twin", kernels.NATIVE if in_use.native else [], kernels.against_twin, in_use),
    ]
    known = [] if xla else [_native_result()]
    if options.kernels == "pallas":
        detail = "their bits say nothing of a card's, so the CPU's own kernels are checked"
        known.append(Result("promise", "the interpreted kernels", "skipped", detail))
    timings = _each("time", kernels.SMALL, kernels.against_floor, in_use)
    return known, Stage(tasks, _host_workers()), timings


def _promises(name: str, settings: dict[str, Any], variants: list[promise.Variant]) -> list[Task]:
    run = partial(promise.run_built_in, settings, name)
    return [Task("promise", f"{name}: {variant}", partial(run, variant)) for variant in variants]


def built_in_capacity(options: Options) -> Capacity:
    """What the engine of the built-in promise check holds on a GPU."""
    built_in = Options(**promise.built_in_options(options, gpu=True))
    config = parse_config(promise.built_in_config())
    formats = expected_formats(config, options.dtype)
    devices = options.tensor_parallel_size
    footprint = Footprint(config, formats, options.dtype, devices, built_in.drafting(config))
    return plan_capacity(built_in, footprint, gpu_bytes=1 << 50)


def _host_workers() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(os.cpu_count() or 1, memory // _HOST_BYTES, _MOST_WORKERS), 1)


def _sharing_the_card(capacity: Capacity, options: Options) -> tuple[int, float]:
    """How many workers fit on the card, and the share of its memory that each gets."""
    each = max(sum(capacity.parts.values()) * 11 // 10, _LEAST_GPU_BYTES)
    free = gpu_bytes(options.gpu_memory_utilization, options.tensor_parallel_size) or 0
    workers = max(min(_host_workers(), free // (each + _CONTEXT_BYTES)), 1)
    share = min(each / (card_bytes() or each), options.gpu_memory_utilization)
    return workers, share


def _native_result() -> Result:
    if obstacle := native_unsupported_reason():
        detail = f"XLA's slower forms are in use; the kernels need {obstacle}"
        return Result("twin", "the CPU's kernels", "skipped", detail)
    return judged("twin", "the CPU's kernels", True, f"in use, for {', '.join(instructions())}")


def _each(
    check: str, recipes: Iterable[Recipe], run: Callable[..., Iterable[Any]], forms: Kernels
) -> list[Task]:
    return [Task(check, "a kernel", partial(run, check, recipe, forms)) for recipe in recipes]


def _checkpoint_tasks(request: Request) -> list[Task]:
    """One task, so that the checkpoint is loaded once. It has the card to itself."""
    checks = [check for check in (*OF_A_CHECKPOINT, "promise") if check in request.checks]
    if "model" not in request.engine or not checks:
        return []
    run = partial(model.check_checkpoint, request.options, checks)
    return [Task(checks[0], str(request.engine["model"]), run, timeout=math.inf)]
