"""Small checks that each C++ kernel was compiled correctly. They run at every start.

Each calls a kernel directly and compares it with NumPy, since the references take seconds to
compile. It also computes some tokens a second way, which must give the same bits.
"""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.errors import first_line
from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.delta_gates import DeltaInputs
from mtp_jax.ops.delta_rule import DeltaBlocks, DeltaLog, DeltaRows
from mtp_jax.ops.native import backend
from mtp_jax.ops.selfcheck.inputs import noise
from mtp_jax.quant import Layered, LayerIndex
from mtp_jax.quant.fp8 import Fp8Format
from mtp_jax.quant.grouped import INT4, INT8
from mtp_jax.quant.integers import Gptq
from mtp_jax.quant.nvfp4 import Nvfp4Format

_LAYER = 1  # The second of two.
_WINDOW = 5
_TOLERANCE = 1e-4  # As a fraction of the largest value.


def first_fault() -> str | None:
    """Name the first kernel that is wrong, and say how."""
    runs = {
        "linear": _linear,
        "the quantised linear": _quantized,
        "attention": _attention,
        "the delta rule": _delta,
    }
    for name, run in runs.items():
        try:
            expected, among_many, among_few = run()
        except jax.errors.JaxRuntimeError as error:
            return f"{name} failed to compile or run ({first_line(error):.200})"
        for right, many, few in zip(expected, among_many, among_few, strict=True):
            if not np.abs(many - right).max() <= _TOLERANCE * np.abs(right).max():
                return f"{name} differs from its reference"
            if few.tobytes() != many[-len(few) :].tobytes():
                return f"{name} gives a token different bits in decode than in prefill"
    return None


_Results = tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]
"""What NumPy computes, what the kernel does, and the last rows of that as decode computes them."""


def _linear() -> _Results:
    x = noise((101, 2080))  # So many tokens are packed, on a processor that packs them.
    stack = noise((2, 101, 2080), jnp.bfloat16)

    @jax.jit
    def run(weight: Any, *batches: Any) -> Any:
        precisions = Numerics(exact=True), Numerics(exact=False)
        return [[backend.linear(y, weight, each) for each in precisions] for y in batches]

    many, few = jax.device_get(run(Layered(stack.view(np.uint16), _layer()), x, x[-1:]))
    weight = stack[_LAYER].astype(float)
    return [y.astype(float) @ weight.T for y in (x, x.astype(jnp.bfloat16))], many, few


def _quantized() -> _Results:
    x = noise((7, 1056))
    values = noise((9, 1056))
    weights = []
    expected = []
    integers = [Gptq(code=code, group=32, scale_dtype="float16") for code in (INT4, INT8)]
    for kind in (Fp8Format(), *integers, Nvfp4Format()):
        tensors: Any = {
            name: SimpleNamespace(shape=array.shape, whole=array.copy, slices=[(0, array)].copy)
            for name, array in kind.encode("weight", values, {}).items()
        }
        arrays = {key: part for key, _, part in kind.read("weight", tensors)}
        whole = list(map(np.arange, values.shape))
        weights.append(kind.shard(arrays, whole, kind.for_native().abstract(values.shape)))
        expected.append(x @ kind.decode(arrays).T)

    @jax.jit
    def run(weights: Any, *batches: Any) -> Any:
        return [
            [backend.linear(y, each, Numerics(exact=True)) for each in weights] for y in batches
        ]

    many, few = jax.device_get(run(weights, x, x[-1:]))
    return expected, many, few


def _attention() -> _Results:
    """The queries are those of a sequence's second block, in two heads that share a KV head."""
    width = 64
    q = noise((1, BLOCK, 2, width), spread=width**-0.5)
    pools = noise((2, 2, 2, 1, BLOCK, width), jnp.bfloat16)
    table = np.array([[1, 0]], np.int32)

    @jax.jit
    def run(pages: Any, layer: Any, table: Any, *rows: Any) -> Any:
        return [
            backend.paged_attention(y, pages, layer, table, start, length, 0, Numerics(exact=False))
            for y, start, length in rows
        ]

    block = q, *_rows(BLOCK, BLOCK)
    window = q[:, -_WINDOW:], *_rows(2 * BLOCK - _WINDOW, _WINDOW)
    many, few = jax.device_get(run(Pages(*pools.view(np.uint16)), _layer(), table, block, window))
    keys, values = pools[:, table[0], _LAYER].reshape(2, -1, width).astype(float)
    weights = np.exp(q[0] @ keys.T) * np.tri(BLOCK, 2 * BLOCK, BLOCK)[:, None]
    return [weights / weights.sum(-1, keepdims=True) @ values], [many[0]], [few[0]]


def _delta() -> _Results:
    """Prefill and decode run the same tokens from row 1 of the state, and snapshot into row 2."""
    key_dim, value_dim = 128, 40
    before = noise((3, 2, 1, value_dim, key_dim))
    q, k = noise((2, 1, BLOCK, 1, key_dim), spread=key_dim**-0.5)
    log_decay, beta = np.abs(noise((2, 1, BLOCK, 1), spread=0.3))
    v: Any = noise((1, BLOCK, 1, value_dim))
    block = DeltaInputs(q, k, v, -log_decay, beta)
    window = jax.tree.map(lambda x: x[:, :_WINDOW], block)
    unread: Any = [np.zeros((3, 2, _WINDOW, *x.shape[2:]), np.float32) for x in (beta, k, v)]
    log = DeltaLog(*unread)

    @jax.jit
    def run(state: Any, layer: Any, blocks: Any, block: Any, rows: Any, window: Any) -> Any:
        in_prefill = backend.delta_scan(state, layer, blocks, block)
        return in_prefill, backend.delta_rule(state, log, layer, rows, window)

    blocks = DeltaBlocks(*_rows(1, BLOCK, _WINDOW, 2))
    rows = DeltaRows(*_rows(1, 0, _WINDOW, 2, _WINDOW))
    results = jax.device_get(run(before, _layer(), blocks, block, rows, window))
    many, few = ([state[2, _LAYER, 0], out[0, :_WINDOW, 0]] for state, *_, out in results)

    state = before[1, _LAYER, 0].astype(float)
    outputs = []
    for token in range(_WINDOW):
        at = 0, token, 0
        state *= np.exp(-log_decay[at])
        state += np.outer(beta[at] * (v[at] - state @ k[at]), k[at])
        outputs.append(state @ q[at])
    return [state, np.array(outputs)], many, few


def _layer() -> LayerIndex:
    return LayerIndex(*_rows(_LAYER))


def _rows(*fields: int) -> Any:
    """The fields of a batch of one row. They are untyped, since JAX's pytrees are to hold them."""
    return np.array(fields, np.int32)[:, None]
