"""What the kernels may use on each generation of GPU. This module does not import Pallas."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax


class Architecture(NamedTuple):
    capability: tuple[int, int]  # CUDA's compute capability.
    shared_bytes: int  # The shared memory that one program may have.

    @property
    def name(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper has it. The others multiply from registers, with the older `mma`."""
        return self.capability[0] == 9

    @property
    def has_tma(self) -> bool:
        """Without it, loads use `cp.async`, which must stay inside the array."""
        return self.capability >= (9, 0)

    @property
    def converts_e4m3(self) -> bool:
        return self.capability >= (8, 9)


SM_80 = Architecture((8, 0), 163 << 10)
SM_86 = Architecture((8, 6), 99 << 10)
SM_89 = Architecture((8, 9), 99 << 10)
SM_90 = Architecture((9, 0), 227 << 10)
SM_100 = Architecture((10, 0), 227 << 10)
SM_120 = Architecture((12, 0), 99 << 10)
OLDEST = SM_80  # Earlier cards have neither bfloat16 tensor cores nor `cp.async`.
_LEAST_SHARED_BYTES = 99 << 10  # No card from `OLDEST` on has less.

# JAX keeps what it traces under different values of this apart.
_target = jax.make_user_context(None)


def of_this_machine() -> Architecture | None:
    """None for a GPU that is too old, or not NVIDIA's. With no GPU the interpreter is a Hopper."""
    device = jax.devices()[0]
    if device.platform != "gpu":
        return SM_90
    found = re.fullmatch(r"(\d+)\.(\d+)", device.compute_capability)
    if not found or (capability := (int(found[1]), int(found[2]))) < OLDEST.capability:
        return None
    shared_bytes = getattr(device, "shared_memory_per_block_optin", _LEAST_SHARED_BYTES)
    return Architecture(capability, shared_bytes)


def target() -> Architecture:
    """The architecture for which kernels are being traced."""
    architecture = _target.value or of_this_machine()
    if architecture is None:
        raise RuntimeError(f"the Pallas kernels do not support {jax.devices()[0].device_kind}")
    return architecture


@contextmanager
def targeting(architecture: Architecture) -> Iterator[None]:
    """Trace the kernels for this architecture, to interpret them or to compile with no device."""
    with _target(architecture):
        yield
