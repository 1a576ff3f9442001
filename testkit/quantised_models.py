"""Checkpoints in every quantised format. tests/data/quantised/README.md says how they were made.

`python -m testkit.quantised_models FOLDER` writes the unquantised model that they come from to
`FOLDER/original`, and the quantised tensors of each format to `FOLDER/formats`.
"""

import json
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from mtp_jax.checkpoint.shards import shard_tensors
from testkit import DATA
from testkit.tiny import CONFIGS, random_tensors, write_checkpoint

FIXTURES = DATA / "quantised"
MADE_BY_LIBRARIES = sorted(folder.name for folder in FIXTURES.glob("[a-z]*/"))
NAMES = [*MADE_BY_LIBRARIES, "modelopt-nvfp4", "modelopt-fp8"]
# The first layer has a DeltaNet and a dense MLP, and the second attention and experts.
CONFIG = CONFIGS["for_kernels"] | {
    "architectures": ["Qwen3NextForCausalLM"],
    "dtype": "bfloat16",
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_attention_heads": 2,
    "head_dim": 64,
}


@cache
def original():
    return random_tensors(CONFIG)


def module_of(tensor):
    return tensor.rpartition(".")[0]


def fixture(name):
    """The quantised tensors, and the `quantization_config`."""
    if name.startswith("modelopt"):
        return _as_modelopt(name)
    tensors = {key: x.whole() for key, x in shard_tensors(FIXTURES / name).items()}
    return tensors, json.loads((FIXTURES / name / "quantization_config.json").read_text())


def _as_modelopt(name):
    """ModelOpt stores the same bytes as compressed-tensors, under other names."""
    is_fp8 = name.endswith("fp8")
    tensors = {}
    for key, array in fixture("fp8-tensor" if is_fp8 else "nvfp4")[0].items():
        if key.endswith("global_scale"):
            tensors[key.replace("global_scale", "scale_2")] = (1 / array).reshape(())
        else:
            is_scalar = is_fp8 and key.endswith("scale")
            tensors[key.removesuffix("_packed")] = array.reshape(()) if is_scalar else array
        tensors[f"{module_of(key)}.input_scale"] = np.ones((), np.float32)
    settings = {"quant_method": "modelopt", "quant_algo": "FP8" if is_fp8 else "NVFP4"}
    return tensors, settings | {"ignore": ["lm_head", "mtp*"]}


def whole_model(quantised):
    """The unquantised model's tensors, with these in place of those of the same modules."""
    replaced = set(map(module_of, quantised))
    return {key: x for key, x in original().items() if module_of(key) not in replaced} | quantised


def write_quantised(folder, name):
    quantised, settings = fixture(name)
    published = CONFIG | {"quantization_config": settings}
    return write_checkpoint(folder, published, whole_model(quantised))


def mixed():
    """A model with every layout, in a dense matrix or in experts, and with a quantised head."""
    formats = {
        "in_proj_qkvz": "awq",
        "out_proj": "fp8-channel",
        "0.mlp.gate_proj": "modelopt-nvfp4",
        "0.mlp.up_proj": "int8-plain",
        "0.mlp.down_proj": "int4",
        "self_attn.[qk]": "fp8-tensor",
        "self_attn.v": "int4-asymmetric",
        "self_attn.o": "int8",
        "experts.*(gate|up)_proj": "gptq",
        "experts.*down_proj": "nvfp4",
        "shared_expert[.]": "fp8-block",
    }
    quantised = {
        key: array
        for pattern, name in formats.items()
        for key, array in fixture(name)[0].items()
        if re.search(pattern, key)
    }
    in_layer_1 = {key: x for key, x in quantised.items() if key.startswith("model.layers.1.")}
    head = {key.replace("model.layers.1.", "mtp.layers.0."): x for key, x in in_layer_1.items()}
    return whole_model(quantised | head)


if __name__ == "__main__":
    headless = {name: x for name, x in original().items() if not name.startswith("mtp.")}
    write_checkpoint(Path(sys.argv[1], "original"), CONFIG, headless)
    for name in NAMES:
        folder = write_quantised(Path(sys.argv[1], "formats", name), name)
        save_file(fixture(name)[0], folder / "quantised.safetensors")
