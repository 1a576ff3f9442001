"""Printing to the terminal. Control characters in a user's or a model's text are escaped."""

import os
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from mtp_jax.text.inert import inert


def say(kind: str, message: object) -> None:
    """Print `mtp-jax: KIND: MESSAGE` as one line on standard error."""
    line = inert(" ".join(str(message).split()))
    print(f"mtp-jax: {kind}: {line}", file=sys.stderr)


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is, without interpreting markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: bool = True
) -> None:
    """Print a table. With `numbers`, every column but the first is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(inert(str(cell)) for cell in row))
    out = console()
    if not out.is_terminal and "COLUMNS" not in os.environ:  # A file has no edge to wrap at.
        out.width = 200
    out.print(table, soft_wrap=False)
