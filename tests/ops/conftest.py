"""Fixtures for running the Pallas kernels in their interpreter."""

from contextlib import suppress

import jax
import numpy as np
import pytest

from mtp_jax.engine.kernel_selection import machine_unsupported_reason


@pytest.fixture
def numpy_callbacks(monkeypatch):
    """The interpreter calls back for every access, and JAX would wrap each argument in an Array.

    That wrapping takes most of the interpreter's time, so here the callbacks get NumPy's arrays.
    """
    if reason := machine_unsupported_reason():
        pytest.skip(f"the kernels need {reason}")
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    def call(*arrays, callback, **_):
        return [np.asarray(result) for result in callback(*map(np.array, arrays))]

    def to_int(x, otherwise=shared_memory._to_int):
        return x.item() if isinstance(x, np.ndarray) else otherwise(x)

    monkeypatch.setattr("jax._src.callback.io_callback_impl", call)
    monkeypatch.setattr(shared_memory, "_to_int", to_int)


@pytest.fixture
def ordered_sums(monkeypatch):
    """A tensor core sums in the same order wherever a row lies. NumPy is patched to do so too."""

    def ordered(a, b, dtype):
        terms = a.astype(dtype).T[:, :, None] * b.astype(dtype)[:, None]
        return np.ascontiguousarray(terms).sum(0)

    monkeypatch.setattr(np, "matmul", ordered)


@pytest.fixture
def untraced():
    """Keep a kernel that one test traced, with or without a fault, from serving another test."""
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state

    jax.clear_caches()
    yield
    with suppress(Exception):  # The interpreter raises its finding again.
        jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()
    reset_gpu_interpret_mode_state()
    jax.clear_caches()
