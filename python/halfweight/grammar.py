"""Turns `StructuredOutputsParams` into a mask of the allowed tokens for each step, with llguidance."""

import functools
import json
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from halfweight.errors import Error, InvalidArgument
from halfweight.sampling_params import StructuredOutputsParams
from halfweight.tokenizer import Tokenizer, require

if TYPE_CHECKING:
    import llguidance

_KEPT_GRAMMARS = 32
_LONGEST_CAUSE = 300
# Between the parts of JSON. With no bound, a model that is denied its prose can fill `max_tokens` with blank space.
_JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"


class Constraint:
    """One completion's place in a grammar. Its work releases the GIL."""

    def __init__(self, matcher: "llguidance.LLMatcher", first_mask: bytes) -> None:
        self._matcher = matcher
        self.first_mask = first_mask

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.first_mask)

    def mask_after(self, token_id: int) -> bytes:
        """Where the grammar is complete, the mask allows only the end of the text."""
        self._matcher.consume_token(token_id)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise Error(f"structured_outputs could not be followed ({_cause(self._matcher.get_error())}): simplify it")
        return mask


class GrammarCompiler:
    """Compiles for one tokenizer, on any thread, and remembers the latest grammars."""

    def __init__(self, tokenizer: Tokenizer | None, end_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._end_token_ids = end_token_ids
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None

    def compile(self, params: StructuredOutputsParams) -> Constraint:
        """The result is shared: follow only copies of it."""
        try:
            import llguidance
        except ImportError:
            raise InvalidArgument(
                "structured_outputs takes llguidance, which is not installed: pip install 'halfweight[structured]'"
            ) from None
        with self._lock:
            if self._vocabulary is None:
                tokenizer = require(self._tokenizer)
                ends = [token for token in dict.fromkeys(self._end_token_ids) if token < tokenizer.token_count]
                if not ends:
                    raise InvalidArgument("structured_outputs needs an end of text: set the tokenizer's eos_token")
                source = tokenizer.grammar_source()
                self._vocabulary = llguidance.LLTokenizer(source, n_vocab=tokenizer.token_count, eos_token=ends)
        try:
            return _compile(self._vocabulary, _grammar(params))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgument(
                f"structured_outputs is not supported as it is ({_cause(error)}): change it"
            ) from None


def _grammar(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher

    if params.grammar is not None:
        return LLMatcher.grammar_from_lark(_as_lark(params.grammar))
    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if (choices := params.choice) is not None:
        if isinstance(choices, str) or not choices or not all(isinstance(choice, str) for choice in choices):
            raise ValueError(f"choice is {choices!r:.60}, not a list of strings")
        return LLMatcher.grammar_from_lark("start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in choices))
    schema = {"type": "object"} if params.json is None else params.json
    text = schema if isinstance(schema, str) else json.dumps(dict(schema) if isinstance(schema, Mapping) else schema)
    return LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _JSON_SPACE})


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar) if "::=" in grammar else grammar
    except Exception as error:  # The converter raises plain `Exception`s.
        raise ValueError(error) from None


@functools.lru_cache(maxsize=_KEPT_GRAMMARS)
def _compile(vocabulary: "llguidance.LLTokenizer", grammar: str) -> Constraint:
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False)  # Verbose errors quote the text so far.
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return Constraint(matcher, mask)


def _cause(error: object) -> str:
    return " ".join(str(error).replace("<non-verbose/>", "").split())[:_LONGEST_CAUSE]
