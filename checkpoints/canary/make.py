"""Train the canary from the demo, and write its GGUF file. See README.md.

Run it again with the same folder to resume. The file is left in WORK_FOLDER/canary.gguf.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import recipe
from tokenizers import Tokenizer

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.gguf.tokenizer import PRE_TOKENIZERS
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.save import save_weights
from mtp_jax.model.network import weight_shapes
from mtp_jax.quant import dequantize
from testkit.llama_cpp import convert

STEPS = {"backbone": 200, "head": 130}
PRE_TOKENIZER = "qwen35"


def main(work: Path, llama_cpp: Path) -> None:
    out = work / "canary"
    out.mkdir(parents=True, exist_ok=True)
    for name in recipe.SETTINGS:
        shutil.copy(recipe.HERE / name, out)
    shutil.copy(Path(__file__).with_name("config.json"), out)
    words = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[PRE_TOKENIZER]}}
    text = json.dumps(json.loads((recipe.HERE / "tokenizer.json").read_text()) | words)
    (out / "tokenizer.json").write_text(text)

    config = read_config(out)
    demo = Checkpoint.check(recipe.HERE, read_config(recipe.HERE), "float32").weights(None)
    start = {path.replace("shared_expert.", ""): jax.jit(dequantize)(x) for path, x in demo}
    stages = {name: replace(recipe.STAGES[name], steps=steps) for name, steps in STEPS.items()}
    weights = {path: start[path] for path in weight_shapes(config)}
    weights = recipe.trained(config, weights, Tokenizer.from_str(text), stages, work)
    save_weights(out, config, weights)
    convert(llama_cpp, out, work / "canary.gguf", PRE_TOKENIZER, merge=False)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
