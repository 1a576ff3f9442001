"""Measures the memory that loading takes, for random checkpoints of Qwen3.5-0.8B's shape.

Usage: python benchmarks/loading.py WORK_FOLDER | GGUF_FILE

Each is loaded in a new process, after a small model has made JAX start and the kernels load. It
needs Linux and the `test` extra.
"""

import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from mtp_jax import LLM
from mtp_jax.llm import engine_of
from testkit import PUBLISHED
from testkit.tiny import random_tensors, write_checkpoint

_QUANTISED = re.compile(r"(_proj|in_proj_qkv|in_proj_z)[.]weight")
_DRAFTS = {
    "with the 4-bit copy for drafting": {"num_speculative_tokens": 1},
    "without it": {"num_speculative_tokens": 1, "draft_vocab_size": 0},
}


def quantised(kind: str, rows: int, inputs: int) -> dict[str, np.ndarray]:
    """A matrix's tensors, by their last names. Their values do not matter here."""

    def ones(dtype: Any, *shape: int) -> np.ndarray:
        return np.ones(shape, dtype)

    if kind == "FP8":
        scales = ones(np.float32, rows // 128, inputs // 128)
        return {"weight": ones(jnp.float8_e4m3fn, rows, inputs), "weight_scale_inv": scales}
    if kind == "GPTQ":
        return {
            "qweight": ones(np.int32, inputs // 8, rows),
            "qzeros": ones(np.int32, inputs // 128, rows // 8),
            "scales": ones(np.float16, inputs // 128, rows),
        }
    return {
        "weight": ones(np.uint8, rows, inputs // 2),
        "weight_scale": ones(jnp.float8_e4m3fn, rows, inputs // 16),
        "weight_scale_2": ones(np.float32),
    }


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def load(folder: Path, drafts: dict[str, int]) -> tuple[int, int]:
    """Return the bytes of the resident weights, and by how many the peak of memory rose."""
    engine_of(LLM(num_speculative_tokens=0)).setup  # noqa: B018 (this waits for the kernels)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = peak_bytes()
    llm = LLM(folder, speculative_config=drafts, max_model_len=1024, max_num_seqs=1)
    return engine_of(llm).capacity.footprint.weight_bytes, peak_bytes() - before


def main(folder: Path) -> None:
    config = json.loads((PUBLISHED / "Qwen3.5-0.8B" / "config.json").read_text())
    original = random_tensors(config)
    for kind in ("FP8", "GPTQ", "NVFP4"):
        tensors = {name: x for name, x in original.items() if not _QUANTISED.search(name)}
        for name in original.keys() - tensors.keys():
            parts = quantised(kind, *original[name].shape)
            tensors |= {name.removesuffix("weight") + last: x for last, x in parts.items()}
        size = (write_checkpoint(folder, config, tensors) / "model.safetensors").stat().st_size
        for name, drafts in _DRAFTS.items():
            report(f"{kind}, {name}", folder, size, drafts)


def report(name: str, model: Path, size: int, drafts: dict[str, int]) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        resident, peak = process.submit(load, model, drafts).result()
    print(f"{name}, {size / 1e9:.2f} GB: resident {resident / size:.2f}x, peak {peak / size:.2f}x")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if (path := Path(sys.argv[1])).is_file():
        report(path.name, path, path.stat().st_size, {"num_speculative_tokens": 1})
    else:
        main(path)
