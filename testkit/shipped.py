"""Tiny checkpoints with every kind of file that a published one has, and ways to compare them."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from testkit.tiny import CONFIGS, FP8_CONFIG, quantised, random_tensors, write_checkpoint

_VISION = {
    "model.visual.blocks.0.weight": np.arange(256, dtype="u1").view(jnp.float8_e4m3fn),
    "model.visual.blocks.1.weight": np.arange(1 << 16, dtype="u2").view(jnp.bfloat16),
    "model.visual.blocks.2.minus_zero": np.full(3, -0.0, "f4"),
    "model.visual.blocks.3.count": np.array(2**40),
    "model.visual.blocks.4.empty": np.zeros((0, 2), "f2"),
}


def write_shipped(folder, kind, *, fp8=False, head=True, sharded=True):
    """With a vision tower of every bit pattern, and other files. The head shares its shard."""
    config = CONFIGS[kind]
    tensors = random_tensors(CONFIGS[kind])
    if not head:
        tensors = {name: x for name, x in tensors.items() if not name.startswith("mtp.")}
        config = config | {"text_config": config["text_config"] | {"mtp_num_hidden_layers": 0}}
    if fp8:
        config = config | FP8_CONFIG
        tensors = quantised(tensors)[0]
    tensors |= _VISION
    write_checkpoint(folder, config, tensors)
    if sharded:
        (folder / "model.safetensors").unlink()
        homes = {
            x: f"{'layers' if 'model.layers' in x else 'outside'}.safetensors" for x in tensors
        }
        for shard in set(homes.values()):
            mine = {name: x for name, x in tensors.items() if homes[name] == shard}
            save_file(mine, folder / shard, metadata={"format": "pt"})
        index = {
            "metadata": {"total_size": sum(x.nbytes for x in tensors.values())},
            "weight_map": homes,
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "assets").mkdir()
    (folder / "assets" / "LICENSE").write_text("Ours.")
    return folder


def tensors_in(folder):
    return {
        name: (file.name, x["dtype"], x["shape"], bytes(x["data"]))
        for file in folder.glob("*.safetensors")
        for name, x in deserialize(file.read_bytes())
    }


def files_in(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
