"""`mtp-jax canary`: write a small model with which to test another engine."""

from mtp_jax.checkpoint.canary import GGUF_FILE, write_canary
from mtp_jax.cli.convert import NewFolder
from mtp_jax.cli.terminal import say


def canary(output: NewFolder) -> None:
    """Write a small trained Qwen3.5 with an MTP head, for another engine to serve in a sweep."""
    write_canary(output)
    say("done", f"The checkpoint is in {output}, and its GGUF file is {output / GGUF_FILE}")
