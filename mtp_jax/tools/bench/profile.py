"""Where a decode step's time goes, by XLA's profiler and the names of the program's scopes."""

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

_SCOPES = OPERATIONS | {
    *("draft", "verify", "accept", "commit"),
    *("embed", "attention", "deltanet", "mlp", "output", "logits", "sample"),
}
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*)", re.MULTILINE)


@dataclass(frozen=True)
class KernelTime:
    """Of one decode step, over all layers."""

    scope: str
    kernel: str
    launches: float
    microseconds: float


@contextmanager
def tracing(traces: list[Any]) -> Iterator[None]:
    """Adds a trace of what runs meanwhile to `traces`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield
        (file,) = Path(folder).rglob("*.xplane.pb")
        traces.append(jax.profiler.ProfileData.from_file(str(file)))


def time_by_kernel(trace: Any, hlo: str, steps: int, gpu: bool) -> list[KernelTime]:
    """From a trace of so many steps of the program whose optimised HLO is given. Slowest first."""
    labels = {name: _label(text) for name, text in _INSTRUCTION.findall(hlo)}
    launches: Counter[tuple[str, str]] = Counter()
    nanoseconds: Counter[tuple[str, str]] = Counter()
    for instruction, event in _launches(trace.planes, gpu):
        # What the program does not name, such as a transfer, goes by its own name.
        if label := labels.get(instruction, ("", event.name)):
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
    """The events on the first GPU's streams, or on the CPU, each with its HLO instruction."""
    if gpu:
        cards = [plane for plane in planes if plane.name.startswith("/device:GPU:")]
        lines = [
            line for card in cards[:1] for line in card.lines if line.name.startswith("Stream")
        ]
    else:
        lines = [line for plane in planes for line in plane.lines]
    for event in (event for line in lines for event in line.events):
        instruction = dict(event.stats).get("hlo_op", "")
        if gpu or instruction:
            yield instruction, event


def _label(instruction: str) -> tuple[str, str] | None:
    """Its scope and its kernel. None for a loop or a conditional, since its contents count."""
    if re.search(r" (while|conditional|call)\(", instruction):
        return None
    named = re.search(r'op_name="([^";]*)', instruction)
    path = named[1].split("/")[:-1] if named else []
    target = re.search(r'custom_call_target="([^"]*)"', instruction)
    kernel = target[1] if target else "XLA"
    if kernel.startswith("mosaic_gpu") and path:
        kernel = path.pop()
    return "/".join(name for name in path if name in _SCOPES), kernel
