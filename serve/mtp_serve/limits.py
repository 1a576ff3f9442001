"""The most that a request may ask for. docs/server.md lists these for users."""

MAX_BODY_BYTES = 16 << 20
# Parsing JSON holds the GIL, so what a body contains is counted first.
MAX_VALUES = 1 << 21
MAX_KEYS = 1 << 18  # A bias for every token of Qwen's vocabulary fits.
MAX_CONTAINERS = 1 << 17
MAX_DECIMALS = 1 << 18
MAX_DEPTH = 128
MAX_DIGITS = 100

MAX_MESSAGES = 16384
MAX_TOOLS = 4096
MAX_TOOL_REFERENCE_CHARACTERS = 1 << 22
MAX_N = 128
MAX_SAMPLES = 1024  # In one request: its prompts times `n`.
MAX_STOPS = 128
MAX_STOP_CHARACTERS = 16384
MAX_TOKENIZED = 1 << 20

# The products of a request's parts.
MAX_PARAMETER_ENTRIES = 1 << 20  # Each prompt gets a copy of the biases, ids and bad words.
MAX_PROMPT_TOKENS = 1 << 22  # Counted for each sample if the answer repeats them.
MAX_OUTPUT_TOKENS = 1 << 25
MAX_LOGPROBS = 1 << 21

# A client that stalls holds memory, for lack of which others would get a 429.
MAX_STALL_SECONDS = 30
MAX_UPLOAD_SECONDS = 300

# For all requests together.
MAX_UNREAD_BYTES = 256 << 20
MAX_WEIGHT = 1 << 23  # In entries, each of which takes a few hundred bytes of memory.
BODY_BYTES_PER_ENTRY = 16
