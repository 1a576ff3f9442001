"""Times Hugging Face transformers on the same work as the engine, as a baseline."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from mtp_jax.checkpoint.gguf.names import is_gguf
from mtp_jax.errors import InputError, missing_extra
from mtp_jax.tools.bench.timing import Timing


class TransformersTimer:
    """Calls the forward pass with its cache in a bare greedy loop, to spare it `generate`."""

    def __init__(self, folder: Path, dtype: str, random_weights: bool) -> None:
        if is_gguf(folder):
            raise InputError("--transformers needs a folder of safetensors, and not a GGUF file")
        try:
            import torch
            import transformers
        except ImportError as error:
            raise missing_extra("--transformers", "transformers", error) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch_dtype = getattr(torch, dtype)
        if random_weights:
            config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch_dtype)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch_dtype)
        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self._torch = torch
        self._model = model.to(device).eval()
        self.version: str = transformers.__version__

    def prefill(self, prompt: list[int]) -> Timing:
        start = time.perf_counter()
        self._forward([prompt], None)
        return Timing(len(prompt), time.perf_counter() - start)

    def decode(self, prompts: Sequence[list[int]], steps: int) -> Timing:
        """Time `steps` decode steps. The prompts are cut to one length, so none needs padding."""
        shortest = min(map(len, prompts))
        tokens, cache = self._forward([prompt[-shortest:] for prompt in prompts], None)
        start = time.perf_counter()
        for _ in range(steps):
            tokens, cache = self._forward(tokens, cache)
        return Timing(steps * len(prompts), time.perf_counter() - start)

    def _forward(self, tokens: list[list[int]], cache: Any) -> tuple[list[list[int]], Any]:
        """Return each row's next token, and the updated cache."""
        with self._torch.inference_mode():
            ids = self._torch.tensor(tokens, device=self._model.device)
            output = self._model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            return output.logits.argmax(-1).tolist(), output.cache
