"""The GPUs that `plan` knows by name, with their published figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # The bytes that a process can allocate.
    bandwidth: float | None  # Bytes per second. None for a card that is known only by its size.
    hopper: bool  # Whether it can run the Pallas kernels.


CARDS = {
    "h100": Card("H100 SXM", 79 << 30, 3.35e12, hopper=True),
    "h200": Card("H200 SXM", 139 << 30, 4.8e12, hopper=True),
}
