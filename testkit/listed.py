"""The tensors of the published checkpoints, from their lists."""

import csv
import re
from itertools import product

from mtp_jax.config import Mixture


def listed_tensors(folder, config):
    full = config.full_attention
    mlp = config.mlps[0]
    ranges = {
        "layer": range(len(full)),
        "full": [layer for layer in range(len(full)) if layer % 4 == 3],
        "linear": [layer for layer in range(len(full)) if layer % 4 != 3],
        "expert": range(mlp.experts if isinstance(mlp, Mixture) else 0),
    }
    for row in csv.DictReader((folder / "tensors.tsv").read_text().splitlines(), delimiter="\t"):
        keys = re.findall(r"{(\w+)}", row["name"])
        choices = list(product(*(ranges.get(key, range(int(row["count"]))) for key in keys)))
        assert len(choices) == int(row["count"])
        assert row["dtype"] in ("BF16", "F16", "F32", "F8_E4M3")
        for choice in choices:
            name = row["name"].format(**dict(zip(keys, choice, strict=True)))
            yield name, tuple(map(int, row["shape"].split(","))), row["dtype"]
