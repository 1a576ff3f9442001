"""The one interface through which code outside the engine builds programs of its own.

A program is a function of a `Setup`, the weights, a `State` and any other inputs. It runs the model
with `Cache.run`, which takes other mixers if it needs them, and returns the new state and a result.
`program(function, stateful=True)` compiles it, and `Scorer.run` or `Engine.probe` runs it.
"""

from mtp_jax.engine.programs.cache import Cache, Mixer
from mtp_jax.engine.programs.draft import draft, draft_step, init_draft
from mtp_jax.engine.programs.fused_ops import FusedOps
from mtp_jax.engine.programs.jitted import prefill_with_layers, program
from mtp_jax.engine.programs.logits import all_logits, logits_of
from mtp_jax.engine.programs.rows import DecodeBatch, PrefillBatch, window_rows
from mtp_jax.engine.programs.setup import Setup, recurrent_layers
from mtp_jax.engine.programs.state import State, pool_dtype

__all__ = [
    "Cache",
    "DecodeBatch",
    "FusedOps",
    "Mixer",
    "PrefillBatch",
    "Setup",
    "State",
    "all_logits",
    "draft",
    "draft_step",
    "init_draft",
    "logits_of",
    "pool_dtype",
    "prefill_with_layers",
    "program",
    "recurrent_layers",
    "window_rows",
]
