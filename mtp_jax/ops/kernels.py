"""The forms of each hot operation, and which of them a program is built from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import jax

from mtp_jax.ops import (
    attention,
    delta_chunk,
    delta_step,
    dense,
    draw,
    experts,
    logprobs,
    residual,
    xla_gpu,
)
from mtp_jax.ops.native.forms import FORMS as NATIVE

Operation = Callable[..., Any]


def _around(whole: Operation, **wide_part: Operation) -> tuple[Operation, Operation]:
    return whole, partial(whole, **wide_part)


# By name: the XLA form that keeps the promise, the XLA form for a GPU, and the kernel's module.
_FORMS: dict[str, tuple[Operation, Operation, str]] = {
    "linear": (dense.linear, xla_gpu.linear, "matmul"),
    "routed_experts": (experts.routed_experts, xla_gpu.routed_experts, "experts"),
    "paged_attention": (attention.paged_attention, xla_gpu.paged_attention, "attention"),
    "delta_prefill": (delta_chunk.delta_prefill, delta_chunk.delta_prefill, "delta_prefill"),
    # A decoding layer is made of these, which do more in each launch.
    "add_norm": (residual.add_norm, residual.add_norm, "residual"),
    "linears": (*_around(dense.linears, linear=xla_gpu.linear), "matmul"),
    "mixture": (*_around(experts.mixture, experts=xla_gpu.routed_experts), "experts"),
    "attention_step": (
        *_around(attention.attention_step, attend=xla_gpu.paged_attention),
        "attention_step",
    ),
    "delta_step": (delta_step.delta_step, xla_gpu.delta_step, "delta_step"),
    "delta_keep": (delta_step.delta_keep, delta_step.delta_keep, "delta_step"),
    # The drafts' output matrix, and the sampler.
    "shortlist_linear": (*_around(dense.shortlist_linear, linear=xla_gpu.linear), "matmul"),
    "draw": (draw.draw, draw.draw_together, "draw"),
    "score": (logprobs.score, logprobs.score_together, "logprobs"),
}
OPERATIONS = frozenset(_FORMS)


@dataclass(frozen=True)
class Kernels:
    """Hashable, so it can key a program. An operation's forms share one signature."""

    pallas: frozenset[str] = frozenset()  # The operations that run as kernels.
    gpu: bool = False  # Otherwise kernels are interpreted, and XLA's forms take rows in turn.
    native: bool = False  # A CPU runs our C++ kernels.

    def __getitem__(self, name: str) -> Operation:
        """The operation, under a scope of its own name so that a profile shows it."""
        return jax.named_scope(name)(self._form(name))

    def __getattr__(self, name: str) -> Operation:
        if name not in _FORMS:
            raise AttributeError(name)
        return self[name]

    def _form(self, name: str) -> Operation:
        serial, for_gpu, module = _FORMS[name]
        if self.native and name in NATIVE:
            return NATIVE[name]
        if name not in self.pallas:
            return for_gpu if self.gpu else serial
        # Imported late, since the kernels need a newer JAX than the rest.
        kernel = getattr(import_module(f"mtp_jax.ops.pallas.{module}"), name)
        return partial(kernel, interpret=not self.gpu)

    def __str__(self) -> str:
        if not self.pallas:
            return "native" if self.native else "xla"
        others = ", ".join(sorted(OPERATIONS - self.pallas))
        return "pallas" + " (interpreted)" * (not self.gpu) + f" but for {others}" * bool(others)
