"""What the server refuses. docs/server.md states each of these."""

BODY_BYTES = 8 << 20
ALL_BODY_BYTES = 256 << 20
"""Of the requests in progress together."""
NESTING = 64
N = 128
CHOICES = 1024
"""Prompts times `n`."""
STOP_STRINGS = 32
STOP_LENGTH = 256
TOKEN_IDS = 1024
"""In `logit_bias`, and in `stop_token_ids`."""
TOP_LOGPROBS = 20
LOGPROBS = 4_000_000
"""In a whole answer, if it runs to its full length."""
MESSAGES = 10_000
TOOLS = 512

BODY_SECONDS = 60.0
"""For a body to arrive."""
STALL_SECONDS = 30.0
"""For a client to read any of what waits for it."""
IDLE_SECONDS = 75.0
"""For a connection to bring its next request. It outlasts the 60 s of common proxies, so that they close first."""
