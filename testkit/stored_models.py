"""Remakes the two tiny models on which the files in `stored/` were made.

A resume file holds a digest of its model's files, so those must have the same bytes on any machine
and with any version of any library. The weights therefore come from a hash function, and the
safetensors file is written by hand.
"""

import hashlib
import json
import math
import shutil

import numpy as np

from testkit import DATA

STORED = DATA / "stored"


def write_stored_model(name, folder):
    """Write the model `stored/models/NAME` into `folder`."""
    models = STORED / "models"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(models / name / "config.json", folder / "config.json")
    shutil.copyfile(models / "tokenizer.json", folder / "tokenizer.json")
    shutil.copyfile(models / "chat_template.jinja", folder / "chat_template.jinja")
    header = {}
    data = b""
    for line in (models / name / "tensors.tsv").read_text().splitlines():
        tensor, dtype, sizes = line.split("\t")
        shape = json.loads(sizes)
        start = len(data)
        data += _values(tensor, dtype, math.prod(shape))
        header[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


def _values(tensor, dtype, count):
    """Multiples of 1/512 from -0.25 to 0.25, which bfloat16 holds exactly."""
    numerators = np.frombuffer(hashlib.shake_256(tensor.encode()).digest(count), np.int8)
    values = (numerators / 512).astype("<f4")
    if dtype == "BF16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    return values.tobytes()
