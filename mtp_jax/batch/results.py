"""What a worker hands to the output: finished lines, and counts for the progress meter."""

from dataclasses import dataclass, field


@dataclass
class Results:
    """The output lines of zero or more consecutive rows, and the work done since the last ones."""

    lines: bytearray = field(default_factory=bytearray)
    kernels: frozenset[str] = frozenset()  # Describes the kernels and hardware that made them.
    rows: int = 0
    failed: int = 0  # Rows with an error.
    cut_off: int = 0  # Samples that ended at a length limit.
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    def add(self, more: "Results") -> None:
        self.lines += more.lines
        self.kernels |= more.kernels
        self.rows += more.rows
        self.failed += more.failed
        self.cut_off += more.cut_off
        self.tokens += more.tokens
        self.drafted += more.drafted
        self.accepted += more.accepted
