"""Tokenizes a text of any length piece by piece, with the ids that one call on all of it would give.

The tokenizers library takes over a hundred bytes of memory for each character of its input, so it is given one block
at a time. Each block starts with the end of the one before, so that no token is cut, and none takes the form that it
would have at the start of a text.
"""

from collections.abc import Iterable, Iterator

from halfweight.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 1 << 16
# The characters on each side of a cut that are tokenized with it. Text this far away no longer changes a token.
_CONTEXT_CHARACTERS = 512
# This exceeds the length of any token, so one of the positions that are tried for a cut lies between two tokens.
_CUTS_TRIED = 256
# The tokens before a cut that must be the same whether tokenizing starts with its context or with the block.
_AGREEING_TOKENS = 2


def encode_pieces(
    tokenizer: Tokenizer, pieces: Iterable[str], *, add_special_tokens: bool = True
) -> Iterator[list[int]]:
    """Yields lists of ids that together equal `tokenizer.encode("".join(pieces), add_special_tokens=...)`."""
    before, after = (tokenizer.start_ids, tokenizer.end_ids) if add_special_tokens else ([], [])
    yield [*before]
    parts: list[str] = []
    length, enough = 0, _BLOCK_CHARACTERS
    repeated = 0  # The block's first tokens are those of its context, which the block before has yielded.
    for piece in pieces:
        for offset in range(0, len(piece), _BLOCK_CHARACTERS):
            parts.append(piece[offset : offset + _BLOCK_CHARACTERS])
            length += len(parts[-1])
            if length < enough:
                continue
            block = "".join(parts)
            ids = _encode(tokenizer, block)
            if (cut := _find_cut(tokenizer, block, ids)) is None:
                enough = 2 * length
                continue
            rest, context_tokens, later_tokens = cut
            yield ids[repeated : len(ids) - later_tokens]
            parts, length, enough, repeated = [rest], len(rest), _BLOCK_CHARACTERS, context_tokens
    yield _encode(tokenizer, "".join(parts))[repeated:] + after


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _find_cut(tokenizer: Tokenizer, block: str, ids: list[int]) -> tuple[str, int, int] | None:
    """Looks near the block's end for a place between two tokens, from whose context the same tokens follow.

    Returns the text from that context on, and how many of its tokens lie before the cut and after it.
    """
    for tried in range(_CUTS_TRIED):
        rest = block[-2 * _CONTEXT_CHARACTERS - tried :]
        context, whole = _encode(tokenizer, rest[:_CONTEXT_CHARACTERS]), _encode(tokenizer, rest)
        later = len(whole) - len(context)
        shared = later + _AGREEING_TOKENS
        if later > 0 and whole[: len(context)] == context and whole[-shared:] == ids[-shared:]:
            return rest, len(context), later
    return None
