"""How much traffic a sweep sends. The command's help reads this without importing pydantic."""

from dataclasses import dataclass

MAX_CONCURRENCY = 512
MAX_TOKENS = 1 << 20


@dataclass(frozen=True)
class Sizes:
    requests: int = 16  # For each condition.
    max_concurrency: int = 32
    max_tokens: int = 256
    long_output_tokens: int = 2048
    long_prompt_tokens: int = 65536
    every_level: bool = True  # Of concurrency. Otherwise only one client and the most are tried.


QUICK = Sizes(6, 4, 64, 512, 2048, every_level=False)
