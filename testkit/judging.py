"""Rows, replies and small helpers that the tests of the oracle share."""

import base64
import io
import json
from dataclasses import replace

import numpy as np

from mtp_jax import SamplingParams
from testkit.rig import job

GREEDY = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
WIDE = replace(GREEDY, temperature=1, top_k=20)
PROMPTS = [job(65, salt).prompt for salt in range(4)]
ROW = {"id": "a", "prompt_token_ids": [1, 2], "token_ids": [3, 4]}
SCORES = [-0.5, -0.25]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def stream(*chunks):
    return "".join(f"data: {json.dumps(x)}\n\n" for x in chunks) + "data: [DONE]\n\n"


def reply(**choice):
    return {"id": "a", "choices": [{"index": 0} | choice]}


def as_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def verdicts(report):
    return [x["verdict"] for x in report["sequences"]]


def without(rows, *keys):
    return [{key: x for key, x in row.items() if key not in keys} for row in rows]
