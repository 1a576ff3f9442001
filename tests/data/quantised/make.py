"""Makes the checkpoints in this folder, each with its format's own library. See README.md."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from auto_round import AutoRound
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import model_free_ptq
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
IGNORED = ["lm_head", "re:.*embed_tokens", "re:.*conv1d", "re:.*gate$", "re:.*in_proj_ba"]
BY_TENSOR = QuantizationArgs(num_bits=8, type="float", strategy="tensor")
IN_GROUPS = QuantizationArgs(num_bits=4, strategy="group", group_size=32, symmetric=False)
INT8_IN_GROUPS = QuantizationArgs(num_bits=8, strategy="group", group_size=64, symmetric=False)
SCHEMES = {
    "int4": "W4A16",
    "int4-asymmetric": QuantizationScheme(targets=["Linear"], weights=IN_GROUPS),
    "int8": QuantizationScheme(targets=["Linear"], weights=INT8_IN_GROUPS),
    "int8-plain": "W8A8",
    "fp8-tensor": QuantizationScheme(targets=["Linear"], weights=BY_TENSOR),
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "nvfp4": "NVFP4A16",
}
ROUNDED = {
    "gptq": ("auto_gptq", {"group_size": 64}),
    "auto-round": ("auto_round", {}),
    "auto-round-mixed": ("auto_round", {"scheme": "W4A16_MIXED", "disable_model_free": True}),
    "awq": ("auto_awq", {"sym": False, "group_size": 64}),
}


def quantise(name, source, target):
    if name in SCHEMES:
        model_free_ptq(source, target, scheme=SCHEMES[name], ignore=IGNORED, device="cpu")
        return
    layout, options = ROUNDED[name]
    options = {
        "scheme": "W4A16",
        "iters": 0,
        "disable_opt_rtn": True,
        "device_map": "cpu",
    } | options
    tool = AutoRound(str(source), enable_torch_compile=False, **options)
    tool.quantize_and_save(str(target), format=layout)


def keep_what_changed(source, made, kept):
    """The tests make the unquantised tensors again from their seed."""
    before = load_file(source / "model.safetensors")
    (config,) = made.rglob("config.json")
    tensors = {}
    for file in config.parent.glob("*.safetensors"):
        tensors |= load_file(file)
    unchanged = {name for name in before if name in tensors and tensors[name].element_size() > 1}
    shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir()
    save_file({x: tensors[x] for x in tensors.keys() - unchanged}, kept / "quantised.safetensors")
    settings = json.loads(config.read_text())["quantization_config"]
    (kept / "quantization_config.json").write_text(json.dumps(settings, indent=1) + "\n")


if __name__ == "__main__":
    source = Path(sys.argv[1])
    for name in sys.argv[2:] or [*SCHEMES, *ROUNDED]:
        with tempfile.TemporaryDirectory() as folder:
            quantise(name, source, Path(folder, "made"))
            keep_what_changed(source, Path(folder), HERE / name)
