"""Breaks a decode step's time down by named scope and kernel, using XLA's profiler."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from mtp_jax.errors import InputError
from mtp_jax.ops.kernels import OPERATIONS

# The `jax.named_scope`s that a profile shows. The other parts of an instruction's name are JAX's.
_PHASES = {"draft", "verify", "accept", "commit"}
_MODULES = {"embed", "attention", "deltanet", "mlp", "output", "logits", "sample"}
_SCOPES = _PHASES | _MODULES | OPERATIONS
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*)", re.MULTILINE)


@dataclass(frozen=True)
class KernelTime:
    """The launches and the time of one kernel in one decode step, summed over all layers."""

    scope: str
    kernel: str
    launches: float
    microseconds: float


@contextmanager
def tracing(traces: list[Any]) -> Iterator[None]:
    """Profile the enclosed code, and append its trace to `traces`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield
        (file,) = Path(folder).rglob("*.xplane.pb")
        traces.append(jax.profiler.ProfileData.from_file(str(file)))


def time_by_kernel(trace: Any, hlo: str, steps: int, gpu: bool) -> list[KernelTime]:
    """Average a trace of `steps` calls of the program `hlo`. The slowest kernel comes first."""
    labels = {name: _label(text) for name, text in _INSTRUCTION.findall(hlo)}
    launches: Counter[tuple[str, str]] = Counter()
    nanoseconds: Counter[tuple[str, str]] = Counter()
    for instruction, event in _launches(trace.planes, gpu):
        # An event that is not in the program, such as a transfer, has no scope and keeps its name.
        label = labels.get(instruction, ("", event.name))
        if label is not None:
            launches[label] += 1
            nanoseconds[label] += event.duration_ns
    if not nanoseconds.total():
        raise InputError(
            "the profiler recorded no kernel; on a GPU it needs CUPTI, which may be missing"
        )
    return [
        KernelTime(*label, launches[label] / steps, spent / steps / 1000)
        for label, spent in nanoseconds.most_common()
    ]


def _launches(planes: Iterable[Any], gpu: bool) -> Iterator[tuple[str, Any]]:
    """Yield each event of the first GPU's streams, or of the CPU, with its HLO instruction."""
    if gpu:
        devices = [plane for plane in planes if plane.name.startswith("/device:GPU:")]
        lines = devices[0].lines if devices else []
        lines = [line for line in lines if line.name.startswith("Stream")]
    else:
        lines = [line for plane in planes for line in plane.lines]
    for line in lines:
        for event in line.events:
            instruction = dict(event.stats).get("hlo_op", "")
            if gpu or instruction:
                yield instruction, event


def _label(instruction: str) -> tuple[str, str] | None:
    """Return an instruction's scope and kernel, or None for control flow, whose body is counted."""
    if re.search(r" (while|conditional|call)\(", instruction):
        return None
    named = re.search(r'op_name="([^";]*)', instruction)
    path = named[1].split("/")[:-1] if named else []
    target = re.search(r'custom_call_target="([^"]*)"', instruction)
    kernel = target[1] if target else "XLA"
    if kernel.startswith("mosaic_gpu") and path:
        kernel = path.pop()
    return "/".join(name for name in path if name in _SCOPES), kernel
