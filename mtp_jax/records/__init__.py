"""The one reader of users' data files. It streams, and knows nothing of models."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    """A JSON value, a table's row or a line of text; or why one could not be read."""

    line: int  # Where it starts, from 1. In Parquet, its row.
    value: Any = None
    fault: str | None = None
    item: int | None = None  # Its index in a JSON array.

    def place(self, file: object) -> str:
        return f"{file}, line {self.line}" + f", item {self.item}" * (self.item is not None)
