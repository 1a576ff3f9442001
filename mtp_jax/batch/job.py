"""The options of a batch, and which of them decide its output."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mtp_jax.checkpoint.fingerprint import fingerprint
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError
from mtp_jax.records.layout import Layout
from mtp_jax.records.rows import Row, RowOptions, read_rows

# Resume files store these names. No other option of the engine can change an answer, so a run
# may resume with, for example, another batch size or number of drafts.
_ENGINE_SETTINGS = (
    "dtype",
    "kernels",
    "tensor_parallel_size",
    "max_model_len",
    "logprobs_mode",
    "load_format",
    "hf_overrides",
)
_ROW_SETTINGS = ("seed", "prompt_column", "chat", "system", "chat_template_kwargs")


@dataclass(frozen=True)
class Job:
    engine: Mapping[str, Any] = field(default_factory=dict)  # The arguments of `LLM`.
    options: RowOptions = field(default_factory=RowOptions)
    openai: bool = False  # Whether the input, and so the output, is in OpenAI's batch format.
    scores: bool = False  # Whether the rows are only scored.

    def __post_init__(self) -> None:
        """Refuse a bad option, or one that the resume file cannot hold, before reading input."""
        for name, value in self.settings.items():
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeError:
                raise InputError(f"--{name.replace('_', '-')} is not UTF-8 text") from None

    def rows(self, layout: Layout, skip: int) -> Iterator[Row]:
        """Return the input's rows, less the first `skip`."""
        return islice(read_rows(layout, self.options, openai=self.openai), skip, None)

    def model_digest(self) -> str:
        engine = Options(**self.engine)
        has_weights = engine.load_format != "dummy"
        return fingerprint(engine.folder(weights=has_weights), weights=has_weights)

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the output, apart from the input and the checkpoint."""
        engine = Options(**self.engine)
        # Older resume files lack these options, so their defaults are left out.
        template = {"chat_template": engine.chat_template} if engine.chat_template else {}
        kv_cache = (
            {"kv_cache_dtype": engine.kv_cache_dtype} if engine.kv_cache_dtype != "auto" else {}
        )
        return {
            **({"score": True} if self.scores else {}),
            **kv_cache,
            **template,
            **self.options.sampling,
            **{name: getattr(self.options, name) for name in _ROW_SETTINGS},
            **{name: getattr(engine, name) for name in _ENGINE_SETTINGS},
        }
