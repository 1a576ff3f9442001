"""The operations that the engine's programs call, and the backend that runs each of them.

There are four backends:

- The reference is plain JAX. It defines each operation, and is batch-invariant on a CPU.
- `native` is C++ for x86 processors.
- `pallas` is Mosaic GPU kernels. Without a GPU they run in Pallas's interpreter.
- `xla_gpu` is plain JAX for a GPU that cannot run the Pallas kernels. It is not batch-invariant.

Each method of `Kernels` is one operation. It calls every backend explicitly, so mypy checks the
callers and the backends against the same signature. The Pallas modules are imported inside the
methods, because they need a newer JAX than the rest of the package.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import (
    Numerics,
    attention,
    delta_rule,
    dense,
    draw,
    experts,
    logprobs,
    mixture,
    residual,
    xla_gpu,
)
from mtp_jax.ops.attention import CAUSAL, Pages, Span
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, GatedNorm, Projections
from mtp_jax.ops.delta_rule import DeltaBlocks, DeltaRows, DeltaTail
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.draw import DrawParams
from mtp_jax.ops.experts import Router
from mtp_jax.ops.logprobs import Scores
from mtp_jax.ops.mixture import Mixed, MixtureWeights
from mtp_jax.ops.native import backend as native
from mtp_jax.ops.residual import LazyResidual
from mtp_jax.quant import Layered, LayerIndex, Matrix

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function")

_operation_names: set[str] = set()


def _operation(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """List a method in `OPERATIONS`, and run it in a named scope so that profiles show it."""
    _operation_names.add(method.__name__)

    @wraps(method)
    def scoped(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with jax.named_scope(method.__name__):
            return method(*args, **kwargs)

    return scoped


@dataclass(frozen=True)
class Kernels:
    """A choice of backend for each operation. It is hashable, so it can be a static argument."""

    pallas: frozenset[str] = frozenset()  # The operations that run as Pallas kernels.
    gpu: bool = False  # Whether Pallas kernels are compiled, and the others run on `xla_gpu`.
    native: bool = False  # Whether a CPU runs the C++ kernels instead of the references.

    # The oracle's imitation of other engines is built from the next three operations. The first
    # also computes the logits.

    @_operation
    def linear(
        self,
        x: Float32[Array, "T n"],
        weight: Matrix,
        numerics: Numerics,
        outputs: int | None = None,
    ) -> Float32[Array, "T m"]:
        """Compute `x @ weight.T`. With `outputs`, read only that many rows of the weight."""
        if "linear" in self.pallas:
            from mtp_jax.ops.pallas.matmul import linear as kernel

            return kernel(x, weight, numerics, outputs, interpret=not self.gpu)
        linear = self._select(dense.linear, xla_gpu.linear, native.linear)
        return linear(x, weight, numerics, outputs)

    @_operation
    def routed_experts(
        self,
        x: Float32[Array, "T H"],
        gate_up: Matrix,
        down: Matrix,
        chosen: Int32[Array, "T R"],
        routing_weights: Float32[Array, "T R"],
        live: Bool[Array, "T R"],
        numerics: Numerics,
    ) -> Float32[Array, "T H"]:
        """Sum the outputs of each token's `chosen` experts, skipping choices that aren't `live`."""
        if "routed_experts" in self.pallas:
            from mtp_jax.ops.pallas.experts import routed_experts as kernel

            return kernel(
                x, gate_up, down, chosen, routing_weights, live, numerics, interpret=not self.gpu
            )
        run = self._select(experts.routed_experts, xla_gpu.routed_experts, native.routed_experts)
        return run(x, gate_up, down, chosen, routing_weights, live, numerics)

    @_operation
    def paged_attention(
        self,
        q: Float32[Array, "rows Q Hq D"],
        pages: Pages,
        layer: LayerIndex,
        tables: Int32[Array, "rows M"],
        starts: Int32[Array, " rows"],
        lengths: Int32[Array, " rows"],
        first: int,
        numerics: Numerics,
        span: Span = CAUSAL,
    ) -> Float32[Array, "rows Q Hq D"]:
        """Compute attention over the KV cache, ignoring keys before position `first`."""
        if "paged_attention" in self.pallas:
            from mtp_jax.ops.pallas.attention import paged_attention as kernel

            return kernel(
                q,
                pages,
                layer,
                tables,
                starts,
                lengths,
                first,
                numerics,
                span,
                interpret=not self.gpu,
            )
        attend = self._select(
            attention.paged_attention, xla_gpu.paged_attention, native.paged_attention
        )
        return attend(q, pages, layer, tables, starts, lengths, first, numerics, span)

    # Prefill and decode both run the next four, which fuse more work into each kernel launch.

    @_operation
    def add_norm(
        self, stream: LazyResidual, weight: Float32[Array, " H"] | Layered, eps: float, narrow: bool
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        """Return the summed residual stream and its RMS norm, which `narrow` allows in bfloat16."""
        if "add_norm" in self.pallas:
            from mtp_jax.ops.pallas.residual import add_norm as kernel

            return kernel(stream, weight, eps, narrow, interpret=not self.gpu)
        return residual.add_norm(stream, weight, eps, narrow)

    @_operation
    def linears(
        self, x: Float32[Array, "T n"], weights: Sequence[Matrix | Gated], numerics: Numerics
    ) -> list[Float32[Array, "_splits T _m"]]:
        """Multiply `x` by several weights. Each product is returned as split-K partial sums."""
        if "linears" in self.pallas:
            from mtp_jax.ops.pallas.matmul import linears as kernel

            return kernel(x, weights, numerics, interpret=not self.gpu)
        linear = self._select(dense.linear, xla_gpu.linear, native.linear)
        return dense.linears(x, weights, numerics, linear)

    @_operation
    def mixture(
        self,
        stream: LazyResidual,
        weights: MixtureWeights,
        live: Bool[Array, " T"],
        first: Int32[Array, ""],
        router: Router,
        eps: float,
        numerics: Numerics,
    ) -> Mixed:
        """Normalise and route the `live` tokens, and run this device's experts, from id `first`."""
        if "mixture" in self.pallas:
            from mtp_jax.ops.pallas.mixture import mixture as kernel

            return kernel(
                stream, weights, live, first, router, eps, numerics, interpret=not self.gpu
            )
        run = self._select(experts.routed_experts, xla_gpu.routed_experts, native.routed_experts)
        return mixture.mixture(
            stream, weights, live, first, router, eps, numerics, self.add_norm, self.linears, run
        )

    @_operation
    def attention_step(
        self,
        pages: Pages,
        layer: LayerIndex,
        gates: AttentionGates,
        x: Heads,
        tables: Int32[Array, "rows M"],
        starts: Int32[Array, " rows"],
        lengths: Int32[Array, " rows"],
        first: int,
        numerics: Numerics,
    ) -> tuple[Pages, Float32[Array, "T Hq D"]]:
        """Apply QK norm and RoPE, write the KV cache, attend, and apply the output gate."""
        if "attention_step" in self.pallas:
            from mtp_jax.ops.pallas.attention_step import attention_step as kernel

            return kernel(
                pages,
                layer,
                gates,
                x,
                tables,
                starts,
                lengths,
                first,
                numerics,
                interpret=not self.gpu,
            )
        attend = self._select(
            attention.paged_attention, xla_gpu.paged_attention, native.paged_attention
        )
        return attention.attention_step(
            pages, layer, gates, x, tables, starts, lengths, first, numerics, attend
        )

    # The delta rule has an operation for each program, and the two give a token the same bits.

    @_operation
    def delta_prefill(
        self,
        recurrent_state: Float32[Array, "S layers Hv V K"],
        layer: LayerIndex,
        blocks: DeltaBlocks,
        history: Float32[Array, "N history C"],
        gates: DeltaGates,
        x: Projections,
    ) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
        """Run blocks of prompts, after the `history` of each one's convolution, and commit them."""
        if "delta_prefill" in self.pallas:
            from mtp_jax.ops.pallas.delta_prefill import delta_prefill as kernel

            return kernel(recurrent_state, layer, blocks, history, gates, x, interpret=not self.gpu)
        scan = self._select(delta_rule.delta_scan, xla_gpu.delta_scan, native.delta_scan)
        return delta_rule.delta_prefill(recurrent_state, layer, blocks, history, gates, x, scan)

    @_operation
    def delta_step(
        self,
        recurrent_state: Float32[Array, "S layers Hv V K"],
        tail: DeltaTail,
        windows: DeltaTail,
        layer: LayerIndex,
        rows: DeltaRows,
        gates: DeltaGates,
        x: Projections,
    ) -> tuple[Float32[Array, "S layers Hv V K"], DeltaTail, Float32[Array, "B W Hv V"]]:
        """Replay the accepted tokens into the state, run the window, and note it in `windows`."""
        if "delta_step" in self.pallas:
            from mtp_jax.ops.pallas.delta_step import delta_step as kernel

            return kernel(
                recurrent_state, tail, windows, layer, rows, gates, x, interpret=not self.gpu
            )
        rule = self._select(delta_rule.delta_rule, xla_gpu.delta_rule, native.delta_rule)
        return delta_rule.delta_step(recurrent_state, tail, windows, layer, rows, gates, x, rule)

    @_operation
    def delta_keep(
        self, tail: DeltaTail, windows: DeltaTail, rows: DeltaRows, kept: Int32[Array, " B"]
    ) -> DeltaTail:
        """Store every layer's replay log, and advance its convolution by the `kept` tokens."""
        if "delta_keep" in self.pallas:
            from mtp_jax.ops.pallas.delta_step import delta_keep as kernel

            return kernel(tail, windows, rows, kept, interpret=not self.gpu)
        return delta_rule.delta_keep(tail, windows, rows, kept)

    @_operation
    def delta_output(
        self, norm: GatedNorm, weight: Matrix, numerics: Numerics
    ) -> Float32[Array, "_splits T H"]:
        """Apply the gated norm and multiply by `weight`. The product is split-K partial sums."""
        if "delta_output" in self.pallas:
            from mtp_jax.ops.pallas.delta_output import delta_output as kernel

            return kernel(norm, weight, numerics, interpret=not self.gpu)
        return self.linears(norm.apply(dense.tree_sum), (weight,), numerics)[0]

    # The last three compute the drafts' logits, and sample.

    @_operation
    def shortlist_linear(
        self,
        x: Float32[Array, "T n"],
        weight: Matrix,
        whole: Bool[Array, ""],
        numerics: Numerics,
        outputs: int,
    ) -> Float32[Array, "T m"]:
        """Compute `x @ weight.T`. Unless `whole` is true, only the first `outputs` are valid."""
        if "shortlist_linear" in self.pallas:
            from mtp_jax.ops.pallas.matmul import shortlist_linear as kernel

            return kernel(x, weight, whole, numerics, outputs, interpret=not self.gpu)
        linear = self._select(dense.linear, xla_gpu.linear, native.linear)
        return dense.shortlist_linear(x, weight, whole, numerics, outputs, linear)

    @_operation
    def draw(
        self, logits: Float32[Array, "rows vocab"], params: DrawParams
    ) -> tuple[Float32[Array, " rows"], Int32[Array, " rows"]]:
        """Return each row's top-k and top-p threshold, and the token sampled above it."""
        if "draw" in self.pallas:
            from mtp_jax.ops.pallas.draw import draw as kernel

            return kernel(logits, params, interpret=not self.gpu)
        if self.gpu:
            return draw.draw_batched(logits, params)
        return draw.draw(logits, params)

    @_operation
    def score(
        self,
        logits: Float32[Array, "rows vocab"],
        tokens: Int32[Array, " rows"],
        wanted: Bool[Array, " rows"],
    ) -> Scores:
        """Return the log-probability and rank of each `wanted` row's token, and the top tokens."""
        if "score" in self.pallas:
            from mtp_jax.ops.pallas.logprobs import score as kernel

            return kernel(logits, tokens, wanted, interpret=not self.gpu)
        if self.gpu:
            return logprobs.score_batched(logits, tokens, wanted)
        return logprobs.score(logits, tokens, wanted)

    def indexes_in_place(self, matrix: Any) -> bool:
        """Whether a matmul can read a matrix of this type and shape where it lies in a stack."""
        return "linears" in self.pallas or (self.native and native.has_kernel(matrix))

    def _select(self, reference: _Function, on_gpu: _Function, in_cpp: _Function) -> _Function:
        """Choose among the three backends other than Pallas.

        If their signatures differ, mypy reports the result as a "function of unknown type".
        """
        if self.native:
            return in_cpp
        return on_gpu if self.gpu else reference

    def __str__(self) -> str:
        """Name the backends. Batch jobs store this text in their resume files."""
        if not self.pallas:
            return "native" if self.native else "xla"
        text = "pallas" if self.gpu else "pallas (interpreted)"
        if others := sorted(OPERATIONS - self.pallas):
            text += f" but for {', '.join(others)}"
        return text


OPERATIONS = frozenset(_operation_names)
"""The names of the operations, which are those of the methods of `Kernels`."""
