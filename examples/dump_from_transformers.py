"""Make a dump with transformers, of the same tokens as a dump that `mtp-jax dump` wrote.

python examples/dump_from_transformers.py MODEL ours.safetensors theirs.safetensors
mtp-jax diff ours.safetensors theirs.safetensors
"""

import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def dump(folder: str, ours: str, theirs: str, dtype: torch.dtype = torch.float32) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    decoder = model.get_decoder()
    tensors = {"token_ids": load_file(ours)["token_ids"]}

    def keep(name: str, module: torch.nn.Module, part: int = 0) -> None:
        """Save the module's output, or this part of it if it is a tuple."""

        def hook(_: torch.nn.Module, inputs: tuple, out: torch.Tensor | tuple) -> None:
            tensors[name] = (out[part] if isinstance(out, tuple) else out).clone()

        module.register_forward_hook(hook)

    keep("embeddings", decoder.embed_tokens)
    keep("hidden", decoder.norm)
    keep("logits", model.lm_head)
    for index, layer in enumerate(decoder.layers):
        keep(f"layers.{index}.mixer", getattr(layer, "linear_attn", None) or layer.self_attn)
        keep(f"layers.{index}.mlp", layer.mlp)
        keep(f"layers.{index}.output", layer)
        if hasattr(layer.mlp, "experts"):
            keep(f"layers.{index}.router_logits", layer.mlp.gate)
            keep(f"layers.{index}.experts", layer.mlp.gate, part=2)

    cache = model(tensors["token_ids"][None].long(), use_cache=True).cache
    for index, layer in enumerate(decoder.layers):
        if hasattr(layer, "linear_attn"):
            tensors[f"layers.{index}.state"] = cache.layers[index].recurrent_states[0]
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, theirs)


if __name__ == "__main__":
    model, ours, theirs = sys.argv[1:]
    dump(model, ours, theirs)
