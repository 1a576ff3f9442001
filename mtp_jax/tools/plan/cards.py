"""The cards that can be planned for, by their published figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # Bytes that a program can have.
    bandwidth: float | None  # Bytes per second.
    hopper: bool


CARDS = {
    "h100": Card("H100 SXM", 79 << 30, 3.35e12, hopper=True),
    "h200": Card("H200 SXM", 139 << 30, 4.8e12, hopper=True),
}
