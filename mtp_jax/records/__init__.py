"""The one reader of users' data files. It streams them, so they need not fit in memory.

source.py        opens a file, a pipe or standard input, and decodes it
layout.py        detects the format, and iterates over the file's records
json_values.py   reads JSON and JSON Lines
tables.py        reads CSV and Parquet
columns.py       knows the columns' names and the types of their cells
prompts.py       finds the column that holds a row's prompt
rows.py          gives each row of a file of prompts its id and its seed
requests.py      turns a row into a prompt and sampling parameters for a model
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    """A JSON value, a table's row or a line of text. If it is unreadable, `fault` says why."""

    line: int  # The line on which it starts, counted from 1. In Parquet, the number of its row.
    value: Any = None
    fault: str | None = None
    item: int | None = None  # Its index, if it is an item of a JSON array.

    def place(self, file: object) -> str:
        """Say where the record is, for an error message."""
        if self.item is None:
            return f"{file}, line {self.line}"
        return f"{file}, line {self.line}, item {self.item}"
