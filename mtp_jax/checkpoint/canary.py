"""Writes the canary, a small dense model for testing other engines, in both of its forms."""

from pathlib import Path

import jax.numpy as jnp

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.convert import copy_other_files, write_safetensors
from mtp_jax.checkpoint.dequantised import dequantised
from mtp_jax.checkpoint.folder import SINGLE_FILE, demo_folder, read_json
from mtp_jax.utils.atomic import new_folder

GGUF_FILE = "canary.gguf"


def write_canary(target: Path) -> None:
    """Only the GGUF file is shipped. It was converted from BF16, so BF16 holds its values."""
    source = demo_folder("canary")
    decoded = dequantised(source / GGUF_FILE)
    settings = {**decoded.settings, "config.json": read_json(source / "config.json")}
    tensors = {name: x.whole().astype(jnp.bfloat16) for name, x in decoded.tensors.items()}
    with new_folder(target) as folder:
        copy_other_files(Contents(source, {}, {}, {}, None, [source / GGUF_FILE], settings), folder)
        write_safetensors(tensors, folder / SINGLE_FILE, {"format": "pt"})
