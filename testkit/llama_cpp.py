"""Runs llama.cpp's converter, which needs the `transformers` extra and `sentencepiece`."""

import os
import subprocess
import sys

# The converter refuses a tokenizer that it does not know, unless it is told the name of its kind.
_CONVERT = """
import runpy, sys
sys.path.insert(0, "gguf-py")
import conversion.base, conversion.qwen
kind = sys.argv.pop(1)
if sys.argv.pop(1) == "False":
    conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
conversion.base.TextModel.get_vocab_base_pre = lambda *_: kind
runpy.run_module("convert_hf_to_gguf", run_name="__main__")
"""


def convert(source, folder, file, pre_tokenizer, *options, merge=True):
    """`source` is llama.cpp's source tree. Its older builds cannot read merged projections."""
    arguments = pre_tokenizer, str(merge), folder, "--outtype", "bf16", "--outfile", file, *options
    settings = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-c", _CONVERT, *arguments], cwd=source, env=settings, check=True
    )
