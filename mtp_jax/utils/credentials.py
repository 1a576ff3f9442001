"""Keeps passwords and keys out of reports, because those get passed around."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

_KEY_FLAG = "--api-key"


def without_credentials(url: str) -> str:
    return re.sub(r"(?s)(?<=://).*@", "", url)


def shown_command(arguments: Sequence[str]) -> str:
    shown = ["mtp-jax"]
    for previous, argument in pairwise(["", *arguments]):
        if previous == _KEY_FLAG:
            shown.append("KEY")
        elif argument.startswith(f"{_KEY_FLAG}="):
            shown.append(f"{_KEY_FLAG}=KEY")
        else:
            shown.append(without_credentials(argument))
    return shlex.join(shown)
