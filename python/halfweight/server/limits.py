"""What the server refuses. docs/reference/limits.md states the main limits."""

BODY_BYTES = 8 << 20
ALL_BODY_BYTES = 256 << 20
"""The total size of the bodies of all requests in progress."""
NESTING = 64
JSON_NODES = 500_000
"""The most strings, lists and objects in a body, keys included. Each costs far more memory and time than its bytes."""
JSON_KEYS = 200_000
"""The most keys in all of a body's objects together."""
JSON_INTEGERS = 500_000
JSON_FLOATS = 50_000
JSON_DIGITS = 500
"""The last three limit a body's numbers, token ids aside. Encoding them again, as for a schema, holds the GIL."""
N = 128
CHOICES = 1024
"""The most completions in one request: its prompts times `n`."""
PROMPT_TOKENS = 16_000_000
"""The most prompt tokens in one request. Each prompt counts `n` times, since each completion has a copy."""
ALL_TOKENS = 128_000_000
"""The most prompt and output tokens of all completions in progress. A log-probability counts as a token."""
TOKENIZED = 1 << 18
"""The most tokens for `/tokenize` and `/detokenize`, unless twice the context is more."""
CACHE_SALT_LENGTH = 1024
STOP_STRINGS = 32
STOP_LENGTH = 256
TOKEN_IDS = 1024
"""The most entries in `logit_bias`, and in `stop_token_ids`."""
TOP_LOGPROBS = 20
LOGPROBS = 4_000_000
"""The most log-probabilities in a response, counted as if it ran to its full length."""
MESSAGES = 10_000
TOOLS = 2048

SMALL_BODY_BYTES = 64 << 10
SMALL_TOKENS = 1 << 16
SMALL_CHOICES = 4
"""A request within these is small, and may use the part of each shared limit that is kept from large ones."""

TINY_BODY_BYTES = 1 << 10
"""A completion request of this size costs less to read on the event loop than to hand to a thread."""

COUNT_SECONDS = 1.0
"""How often a request's output is counted against `ALL_TOKENS`."""
KEEP_ALIVE_SECONDS = 15.0
"""How often a silent stream of the Responses or the Messages API gets an event. Agents give up on a long silence."""
BODY_SECONDS = 60.0
"""How long a body may take to arrive."""
STALL_SECONDS = 30.0
"""How long a client may go without reading any of the response that waits for it."""
IDLE_SECONDS = 75.0
"""How long a connection may be idle. This exceeds the 60 s of common proxies, so that they close it first."""
EXIT_SECONDS = 15.0
"""How long the process may take to exit once it has drained its requests."""
