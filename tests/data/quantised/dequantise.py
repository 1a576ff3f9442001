"""Records the values that each format's own library reads from the checkpoints. See README.md."""

import hashlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils import model as gptq_versions
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent


def compressed_tensors(own, settings):
    (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme)
    )
    return compressor.decompress(own, scheme)["weight"].bfloat16()


def auto_round(own, settings):
    inputs, outputs = settings["group_size"] * len(own["scales"]), own["qweight"].shape[1]
    bits = 32 * len(own["qweight"]) // inputs
    padded = -(-outputs // 32) * 32  # Its layer takes no other sizes.
    layer = QuantLinear(bits, settings["group_size"], inputs, padded, False)
    for name in ("qweight", "qzeros", "scales"):
        getattr(layer, name)[:, : own[name].shape[1]] = own[name]
    return layer(torch.eye(inputs, dtype=torch.float16)).T[:outputs]


def awq(own, settings):
    return dequantize_gemm(
        own["qweight"], own["qzeros"], own["scales"], 4, settings["group_size"]
    ).T


def modelopt(own, settings):
    values, scale = own["weight"], own["weight_scale"]
    if settings["quant_algo"] == "FP8":
        return FP8QTensor(values.shape, torch.bfloat16, values).dequantize(scale=scale)
    matrix = NVFP4QTensor((len(values), 2 * values.shape[1]), torch.bfloat16, values)
    return matrix.dequantize(scale=scale, double_scale=own["weight_scale_2"], block_sizes={-1: 16})


READERS = {
    "compressed-tensors": compressed_tensors,
    "gptq": auto_round,
    "auto-round": auto_round,
    "awq": awq,
    "modelopt": modelopt,
}


def digest(folder):
    """The dtype in which the library gives its values, and the digest of all the matrices."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    modules = {}
    for name, tensor in load_file(folder / "quantised.safetensors").items():
        module, _, key = name.rpartition(".")
        modules.setdefault(module, {})[key] = tensor
    total = hashlib.sha256()
    for _, own in sorted(modules.items()):
        values = READERS[settings["quant_method"]](own, settings)
        total.update((values.float() + 0).contiguous().numpy())  # Adding 0 turns -0 into 0.
    return {"dtype": str(values.dtype).removeprefix("torch."), "sha256": total.hexdigest()}


def asymmetric_gptq():
    """One matrix as GPTQModel saves it, and as it reads that. Its zero points take every value."""
    torch.manual_seed(0)
    zeros = torch.randint(16, (32, 4))
    scales = torch.rand(32, 4).half() + 0.5
    groups = torch.arange(128, dtype=torch.int32) // 32
    linear = torch.nn.Linear(128, 32, bias=False)
    linear.weight.data = (torch.randint(16, (32, 128)) - zeros[:, groups]) * scales[:, groups]
    layer = TorchLinear(4, 32, sym=False, desc_act=False, in_features=128, out_features=32)
    layer.pack_original(linear, scales, zeros, groups)
    layout = {"bits": 4, "pack_dtype": torch.int32}
    gptq_versions.convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(**layout))
    saved = {f"matrix.{name}": x.clone() for name, x in layer.state_dict().items()}
    gptq_versions.convert_gptq_v1_to_v2_format_module(layer, **layout)
    return saved | {"values": layer.dequantize_weight().T.contiguous()}


if __name__ == "__main__":
    digests = {folder.name: digest(folder) for folder in sorted(Path(sys.argv[1]).iterdir())}
    (HERE / "dequantised.json").write_text(json.dumps(digests, indent=1) + "\n")
    save_file(asymmetric_gptq(), HERE / "gptqmodel.safetensors")
