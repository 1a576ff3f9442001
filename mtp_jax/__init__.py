"""Bit-reproducible speculative decoding for Qwen3-Next and its relatives.

The names below are the public interface. Every other module is private.
"""

from mtp_jax.checkpoint.model import load_model
from mtp_jax.drafters.block import BlockContext, BlockDrafter, CacheContext
from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed
from mtp_jax.drafters.mtp import MtpDrafter
from mtp_jax.drafters.ngram import NgramDrafter
from mtp_jax.engine.outputs import CompletionOutput, Logprob, RequestOutput, Stats, Step
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.llm import LLM
from mtp_jax.model.network import Model
from mtp_jax.oracle.verify import verify
from mtp_jax.policy.policy import Policy
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.sampling.structured import StructuredOutputsParams
from mtp_jax.text.frontend import TextPrompt, TokensPrompt
from mtp_jax.text.reply import Reply, ReplyParser
from mtp_jax.text.tool_calls import ToolCall
from mtp_jax.version import __version__ as __version__

__all__ = [
    "LLM",
    "BlockContext",
    "BlockDrafter",
    "CacheContext",
    "CheckpointError",
    "CompletionOutput",
    "Draft",
    "DraftContext",
    "Drafter",
    "InputError",
    "Logprob",
    "Model",
    "MtpDrafter",
    "NgramDrafter",
    "Observed",
    "Policy",
    "Reply",
    "ReplyParser",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "Step",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "load_model",
    "verify",
]
