"""`min_tokens`, as masks that keep a completion from ending early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfweight.errors import InvalidArgument
from halfweight.sampling_params import SamplingParams


@dataclass
class MinTokens:
    first_mask: bytes
    """Without the tokens that end a completion."""
    full_mask: bytes
    missing: int

    @classmethod
    def of(cls, params: SamplingParams, eos_token_ids: Sequence[int], token_count: int) -> "MinTokens | None":
        """None if no token could end it early, so that it need not wait for masks."""
        if not params.min_tokens:
            return None
        ends = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        if not ends:
            return None
        full = (1 << token_count) - 1
        early = full - sum(1 << int(token) for token in ends if token in range(token_count))
        if not early:
            raise InvalidArgument(f"min_tokens is {params.min_tokens}, but every token is a stop token: give fewer")
        size = (token_count + 7) // 8
        return cls(early.to_bytes(size, "little"), full.to_bytes(size, "little"), params.min_tokens)

    def copy(self) -> "MinTokens":
        return replace(self)

    def mask_after(self, _token_id: int, /) -> bytes:
        self.missing -= 1
        return self.first_mask if self.missing > 0 else self.full_mask
