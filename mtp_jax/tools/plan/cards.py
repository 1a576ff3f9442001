"""The GPUs that `plan` knows by name, with their published figures."""

from dataclasses import dataclass

from mtp_jax.ops.pallas.architecture import SM_80, SM_86, SM_89, SM_90, SM_100, SM_120, Architecture


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # The bytes that a process can allocate, rounded down.
    bandwidth: float | None  # Bytes per second. None for a card that is known only by its size.
    architecture: Architecture | None  # None for such a card too.


CARDS = {
    "h100": Card("H100 SXM", 79 << 30, 3.35e12, SM_90),
    "h200": Card("H200 SXM", 139 << 30, 4.8e12, SM_90),
    "b200": Card("B200", 178 << 30, 8e12, SM_100),
    "rtx-pro-6000": Card("RTX PRO 6000", 94 << 30, 1.792e12, SM_120),
    "rtx-pro-5000": Card("RTX PRO 5000", 47 << 30, 1.344e12, SM_120),
    "rtx-5090": Card("RTX 5090", 31 << 30, 1.792e12, SM_120),
    "l40s": Card("L40S", 44 << 30, 0.864e12, SM_89),
    "rtx-4090": Card("RTX 4090", 47 << 29, 1.008e12, SM_89),
    "rtx-3090": Card("RTX 3090", 47 << 29, 0.936e12, SM_86),
    "a100": Card("A100 SXM 80 GB", 79 << 30, 2.039e12, SM_80),
    "a100-40gb": Card("A100 SXM 40 GB", 39 << 30, 1.555e12, SM_80),
}
