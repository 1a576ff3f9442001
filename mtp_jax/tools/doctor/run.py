"""Decides which checks run on this machine, and runs them in order.

The parent process never starts a JAX backend, so it holds no GPU memory. Planning needs to look at
the devices, and therefore runs in a worker too.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.config import parse_config
from mtp_jax.engine import kernel_cases
from mtp_jax.engine.kernel_cases import start_up_cases
from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.engine.memory.capacity import Capacity, plan_capacity
from mtp_jax.engine.memory.devices import card_bytes, claim_gpu_memory, gpu_bytes, make_mesh
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.native.build import instructions
from mtp_jax.ops.selfcheck.case import Recipe
from mtp_jax.ops.selfcheck.native import check_native
from mtp_jax.tools.doctor import checkpoint, kernels, large_arrays, promise, tune
from mtp_jax.tools.doctor.result import Result
from mtp_jax.tools.doctor.workers import Stage, Task, run_stage

CHECKS = ("promise", "start-up", "twin", "perplexity", "acceptance", "time", "tune")
"""The names that `--only` takes, the most important first. `twin` compares each kernel with its XLA
reference, and `start-up` does the same on the cases that the engine checks when it starts."""
DEFAULT_CHECKS = frozenset(CHECKS) - {"tune"}
CHECKPOINT_CHECKS = ("perplexity", "acceptance")
"""The checks that run only with `--model`."""

_MAX_WORKERS = 16
_WORKER_HOST_BYTES = 3 << 30
_MIN_WORKER_GPU_BYTES = 4 << 30
_CUDA_CONTEXT_BYTES = 1 << 30  # Each process takes this much of the GPU besides JAX's allocation.


@dataclass(frozen=True)
class Settings:
    """What the user asked for. It is pickled, so it holds a drafter's factory and no drafter."""

    engine: dict[str, Any]
    checks: frozenset[str]
    jobs: int | None = None
    make_drafter: Callable[[], Any] | None = None

    def engine_options(self) -> dict[str, Any]:
        """Return the arguments of `LLM`. Making a drafter may start JAX, so call it in a worker."""
        if self.make_drafter is None:
            return self.engine
        return self.engine | {"drafter": self.make_drafter()}


@dataclass(frozen=True)
class Plan:
    about: dict[str, str]  # The device and the version of JAX.
    known: list[Result]  # Results that planning itself found, such as skipped checks.
    stages: list[Stage]


@dataclass(frozen=True)
class _BuiltInChecks:
    """All the checks for one kind of device that need no checkpoint of the user's."""

    known: list[Result]
    parallel: list[Task]
    timings: list[Task]
    workers: int
    gpu_fraction: float | None = None
    large: list[Task] = field(default_factory=list)  # Each needs much of the GPU's memory.


def plan_in_worker(settings: Settings) -> Plan:
    """Make the plan in a worker process. If JAX cannot start there, the plan holds that failure.

    Raises:
        InputError: An option or the checkpoint is not valid.
    """
    run = partial(_plan_or_input_error, settings)
    task = Task("start-up", "JAX and the devices", run, timeout=math.inf)
    (answer,) = run_stage(Stage([task]))
    if isinstance(answer, InputError):
        raise answer
    if isinstance(answer, Result):
        return Plan({"device": "unknown", "jax": jax.__version__}, known=[answer], stages=[])
    return answer


def run_plan(plan: Plan) -> Iterator[Result]:
    """Run the stages one after another, and yield each result as soon as it is known."""
    yield from plan.known
    for stage in plan.stages:
        yield from promise.compare_outputs(run_stage(stage))


def make_plan(settings: Settings, options: Options) -> Plan:
    # Either reason completes the sentence "The Pallas kernels need ...".
    if options.kernels == "xla":
        unsupported_reason: str | None = "a value of --kernels other than xla"
    else:
        unsupported_reason = machine_unsupported_reason()
    if jax.default_backend() == "gpu":
        built_in = _gpu_checks(options, unsupported_reason)
    else:
        built_in = _cpu_checks(options, unsupported_reason)
    known = list(built_in.known)
    if unsupported_reason:
        detail = f"they need {unsupported_reason}"
        known.append(Result("twin", "the Pallas kernels", "skipped", detail))
    if "tune" in settings.checks and not any(x.check == "tune" for x in built_in.large):
        known.append(Result("tune", "the Pallas kernels", "skipped", "it needs them, on a GPU"))

    def chosen(items: Iterable[Any]) -> list[Any]:
        return [item for item in items if item.check in settings.checks]

    stages = [
        Stage(chosen(built_in.parallel), settings.jobs or built_in.workers, built_in.gpu_fraction),
        Stage(chosen(built_in.large), gpu_fraction=options.gpu_memory_utilization),
        Stage(_checkpoint_tasks(settings)),
        # Timings have a single worker, because anything that ran beside them would distort them.
        Stage(chosen(built_in.timings), gpu_fraction=built_in.gpu_fraction),
    ]
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    return Plan(about, chosen(known), stages)


def built_in_capacity(options: Options) -> Capacity:
    """Return the sizes of the engine that the built-in promise check creates on a GPU."""
    built_in = Options(**promise.built_in_options(options, gpu=True))
    config = options.with_kv_cache(parse_config(promise.built_in_config()), {})
    formats = expected_formats(config, options.dtype)
    devices = options.tensor_parallel_size
    footprint = Footprint(config, formats, options.dtype, devices, built_in.drafting(config))
    return plan_capacity(built_in, footprint, gpu_bytes=1 << 50)


def _plan_or_input_error(settings: Settings) -> Iterator[Plan | InputError]:
    """Yield the user's mistake as a value, since an exception would count as a failed check."""
    try:
        options = Options(**settings.engine_options())
        claim_gpu_memory(options.gpu_memory_utilization)
        make_mesh(options.tensor_parallel_size)
        if options.model is not None and settings.checks & {"promise", *CHECKPOINT_CHECKS}:
            _validate_checkpoint(options)
    except InputError as error:
        yield InputError(str(error))
    else:
        yield make_plan(settings, options)


def _validate_checkpoint(options: Options) -> None:
    """Refuse a missing or damaged checkpoint at once. Its own checks only start minutes later."""
    has_weights = options.load_format != "dummy"
    folder = options.folder(weights=has_weights)
    config = read_config(folder, options.hf_overrides)
    if has_weights:
        Checkpoint.check(folder, config, options.dtype, options.needs_head)


def _gpu_checks(options: Options, unsupported_reason: str | None) -> _BuiltInChecks:
    capacity = built_in_capacity(options)
    free_bytes = gpu_bytes(options.gpu_memory_utilization, options.tensor_parallel_size) or 0
    workers, gpu_fraction = _gpu_workers(capacity, options, free_bytes)
    engine_options = promise.built_in_options(options, gpu=True)
    engine_options["gpu_memory_utilization"] = gpu_fraction
    known = []
    start_up: Iterable[Recipe] = []
    if unsupported_reason:
        backend = Kernels(gpu=True)
        engine_options["kernels"] = "xla"
        detail = (
            f"they need {unsupported_reason}, so the engine generates only with --kernels xla, "
            "which does not keep the promise on a GPU"
        )
        known.append(Result("start-up", "the Pallas kernels", "FAILED", detail))
    else:
        backend = Kernels(OPERATIONS, gpu=True)
        # With "auto" every engine would repeat the start-up cases, which are tasks of their own.
        engine_options["kernels"] = "pallas"
        start_up = start_up_cases(capacity.footprint)

    model_name = "random weights at Qwen3-Next-80B's widths"
    parallel = [
        *_promise_tasks(model_name, engine_options, promise.variants(options, gpu=True)),
        *_reference_tasks("start-up", start_up, backend),
        *_reference_tasks("twin", kernel_cases.REAL, backend),
    ]
    timings = _timing_tasks(kernel_cases.TIMED, backend)
    compare = partial(large_arrays.compare_with_small, kernels=backend, free_bytes=free_bytes)
    large = [Task("twin", "a kernel", partial(compare, recipe)) for recipe in kernel_cases.LARGE]
    if backend.pallas:
        large += [Task("tune", x.kernel, partial(tune.tune, x, backend)) for x in tune.TARGETS]
    return _BuiltInChecks(known, parallel, timings, workers, gpu_fraction, large)


def _cpu_checks(options: Options, unsupported_reason: str | None) -> _BuiltInChecks:
    """The Pallas kernels are interpreted for `twin`. All else runs on the CPU's usual backend."""
    only_xla = options.kernels == "xla"
    backend = Kernels(native=not only_xla and check_native() is None)
    engine_options = promise.built_in_options(options, gpu=False)
    engine_options["kernels"] = "xla" if only_xla else "auto"

    parallel = _promise_tasks("the demo", engine_options, promise.variants(options, gpu=False))
    if not unsupported_reason:
        parallel += _reference_tasks("twin", kernel_cases.SMALL, Kernels(OPERATIONS))
    if backend.native:
        parallel += _reference_tasks("twin", kernel_cases.NATIVE, backend)

    known = [] if only_xla else [_native_result()]
    if options.kernels == "pallas":
        detail = "interpreted kernels do not round as a GPU does, so the CPU's backend is checked"
        known.append(Result("promise", "the Pallas kernels", "skipped", detail))
    timings = _timing_tasks(kernel_cases.SMALL, backend)
    return _BuiltInChecks(known, parallel, timings, _host_workers())


def _native_result() -> Result:
    """Report the C++ kernels. Their absence is a failure only where they should have worked."""
    subject = "the C++ kernels"
    unavailable = check_native()
    if unavailable is None:
        return Result("twin", subject, "ok", f"in use, built for {', '.join(instructions())}")
    detail = f"they need {unavailable.reason}, so the slower XLA backend is in use"
    return Result("twin", subject, "FAILED" if unavailable.broken else "skipped", detail)


def _host_workers() -> int:
    """Return how many workers the host's cores and memory allow."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(os.cpu_count() or 1, memory // _WORKER_HOST_BYTES, _MAX_WORKERS), 1)


def _gpu_workers(capacity: Capacity, options: Options, free_bytes: int) -> tuple[int, float]:
    """Return how many workers fit on the GPU, and the fraction of its memory that each gets."""
    engine_bytes = sum(capacity.parts.values())
    worker_bytes = max(engine_bytes * 11 // 10, _MIN_WORKER_GPU_BYTES)
    workers = min(_host_workers(), free_bytes // (worker_bytes + _CUDA_CONTEXT_BYTES))
    fraction = worker_bytes / (card_bytes() or worker_bytes)
    return max(workers, 1), min(fraction, options.gpu_memory_utilization)


def _promise_tasks(
    model_name: str, engine_options: dict[str, Any], variants: list[promise.Variant]
) -> list[Task]:
    tasks = []
    for variant in variants:
        run = partial(promise.run_built_in, engine_options, model_name, variant)
        tasks.append(Task("promise", f"{model_name}: {variant}", run))
    return tasks


def _reference_tasks(check: str, recipes: Iterable[Recipe], backend: Kernels) -> list[Task]:
    compare = partial(kernels.compare_with_reference, check)
    return [Task(check, "a kernel", partial(compare, recipe, backend)) for recipe in recipes]


def _timing_tasks(recipes: Iterable[Recipe], backend: Kernels) -> list[Task]:
    measure = partial(kernels.time_against_roofline, "time")
    return [Task("time", "a kernel", partial(measure, recipe, backend)) for recipe in recipes]


def _checkpoint_tasks(settings: Settings) -> list[Task]:
    """Put all the checks of the user's checkpoint in one task, so that it is loaded only once."""
    checks = [check for check in (*CHECKPOINT_CHECKS, "promise") if check in settings.checks]
    if "model" not in settings.engine or not checks:
        return []
    run = partial(checkpoint.check_checkpoint, settings.engine_options, checks)
    return [Task(checks[0], str(settings.engine["model"]), run, timeout=math.inf)]
