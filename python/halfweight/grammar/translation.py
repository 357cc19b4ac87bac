"""Compiles the user's form with llguidance, and words llguidance's errors in terms of that form."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark

from halfweight.errors import InvalidArgument
from halfweight.grammar.lark import DIRECTIVE, literal
from halfweight.grammar.schema import enforceable, outlined
from halfweight.grammar.vocabulary import GrammarVocabulary

_LONGEST_CAUSE = 300
# The white space allowed in JSON. Without a bound, a constrained model can fill all of `max_tokens` with it.
_JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"
# The worker's limits of time and memory do the job of llguidance's own, whose defaults end an object of 500 optional
# properties in the middle of a reply. Verbose errors would quote the text so far.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=1_000_000,
    step_max_items=20_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=10_000_000,
    verbose_errors=False,
)
# A string, a character class, or blank space and comments with any `|` that follows them.
_GBNF_PART = re.compile(r'"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]|(?:\s|#.*)++(\|)?')
_TOO_MANY_RULES = r"panic: .*symbols\.len\(\)"
_REWORDINGS = {
    f".*{_TOO_MANY_RULES}.*": "it is too large, with over 65,535 rules",
    "panic: (.*?) *(<backtrace>.*)?$": r"llguidance failed on it: \1",
    "Unimplemented keys:": "these keywords cannot be enforced:",
    "oneOf constraints are not supported.*": "the branches of a oneOf may overlap",
    "recursion limit exceeded.*": "it is nested too deeply",
    "(lexer precomputation failed|initial lexer configuration).*": "its patterns are too complex",
    "^NoExtension(Bias)?$": "no text matches it",
}
"""Plainer wordings for the errors that name llguidance's internal settings or states."""

_Rewrite = Callable[[Any, bool], Any]
"""`enforceable` or `outlined`: takes a schema and whether it is strict, and returns the schema to compile."""


def compile_matcher(spec: bytes, vocabulary: GrammarVocabulary, rewrite: _Rewrite = enforceable) -> LLMatcher:
    """A matcher at the start of the grammar. `spec` is a `GrammarSpec`'s data."""
    fields = json.loads(spec)
    form, value, label = fields["form"], fields["value"], fields["label"]
    embedded: list[tuple[str, Any]] = []
    try:
        answer = _grammar(form, value, fields["strict"], vocabulary, rewrite, embedded)
        frame = fields["frame"] and _expanded(fields["frame"], vocabulary, rewrite, embedded)
    except (TypeError, ValueError) as error:
        raise _refusal(label, cause_of(str(error))) from None
    grammars = [answer]
    if frame:
        grammars.insert(0, {"lark_grammar": frame})
    elif fields["thought_end"] is not None:
        grammars.insert(0, {"lark_grammar": _thought(fields["thought_start"], fields["thought_end"], vocabulary)})
    answer["name"] = "answer"
    matcher = LLMatcher(vocabulary.tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_PARSER_LIMITS)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return matcher
    if rewrite is enforceable and re.search(_TOO_MANY_RULES, matcher.get_error()):
        return compile_matcher(spec, vocabulary, outlined)
    for name, schema in embedded:
        alone = json.dumps({"grammars": [{"json_schema": schema}]})
        if error_text := LLMatcher.validate_grammar(alone, limits=_PARSER_LIMITS):
            raise _refusal(name, cause_of(error_text))
    is_users_lark = answer.get("lark_grammar") == value
    raise _refusal(label, cause_of(matcher.get_error(), with_position=is_users_lark))


def _grammar(
    form: str,
    value: Any,
    strict: bool,
    vocabulary: GrammarVocabulary,
    rewrite: _Rewrite,
    embedded: list[tuple[str, Any]],
) -> Any:
    """One entry of llguidance's list of grammars. `embedded` gets the schemas within it, each with its label."""
    if form == "choice":
        if not isinstance(value, list) or not value or not all(isinstance(choice, str) for choice in value):
            raise ValueError(f"choice is {value!r:.60}, not a list of strings")
        # As one terminal they are one automaton, whose work for a token does not grow with their number.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, value))}
    if form in ("grammar", "regex") and not isinstance(value, str):
        raise ValueError(f"{form} is {value!r:.60}, not text")
    if form == "grammar":
        return {
            "lark_grammar": _from_gbnf(value) if _is_gbnf(value) else _expanded(value, vocabulary, rewrite, embedded)
        }
    if form == "regex":
        grammar = LLMatcher.grammar_from_regex(value)
    else:
        schema = {"type": "object"} if form == "json_object" else json.loads(value) if isinstance(value, str) else value
        if not isinstance(schema, dict):
            raise ValueError(f"the schema is {schema!r:.60}, not an object")
        text = json.dumps(rewrite(schema, strict))
        grammar = LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _JSON_SPACE})
    return json.loads(grammar)["grammars"][0]


def _is_gbnf(grammar: str) -> bool:
    """Tells GBNF from Lark. llguidance's own test takes quadratic time in the number of blank lines."""
    return "::=" in grammar and not re.search(r"(?m)^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", grammar)


def _from_gbnf(grammar: str) -> str:
    def respelled(part: re.Match[str]) -> str:
        """The converter drops the leading zeros of a Unicode escape, and passes on characters that Lark refuses."""
        if not (digits := part[1] or part[2]):
            return part[0].replace("\x7f", r"\x7f")
        code = int(digits, 16)
        return rf"\x{code:02x}" if code < 0x80 else chr(code)

    def joined(part: re.Match[str]) -> str:
        """XGrammar, which vLLM uses, lets a line begin with the `|` of an alternative. The converter does not."""
        return " |" if part[1] else part[0]

    try:
        grammar = _GBNF_PART.sub(joined, grammar)
        return gbnf_to_lark(re.sub(r"\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|\\.|\x7f", respelled, grammar))
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # The converter raises plain `Exception`s.
        raise ValueError(error) from None


def _expanded(lark: str, vocabulary: GrammarVocabulary, rewrite: _Rewrite, embedded: list[tuple[str, Any]]) -> str:
    """The grammar with plain Lark in place of the directives of `halfweight.grammar.lark`."""
    parts, position = [], 0
    while (start := lark.find(DIRECTIVE + '{"', position)) >= 0:
        parts.append(lark[position:start])
        directive, position = json.JSONDecoder().raw_decode(lark, start + len(DIRECTIVE))
        match directive:
            case {"marker": str(spelling)}:
                parts.append(_marker(spelling, vocabulary))
            case {"schema": dict(schema), "strict": bool(strict), "label": str(label)}:
                embedded.append((label, schema := rewrite(schema, strict)))
                parts.append(f"%json {json.dumps(schema)}")
            case _:
                raise ValueError(f"{DIRECTIVE}is malformed")
    return "".join(parts) + lark[position:]


def _marker(spelling: str, vocabulary: GrammarVocabulary) -> str:
    return f"<[{vocabulary.specials[spelling]}]>" if spelling in vocabulary.specials else literal(spelling)


def _thought(start: str | None, end: str, vocabulary: GrammarVocabulary) -> str:
    """Lark for a thought and then the grammar named `answer`.

    A thought is any text and special tokens, but it cannot end the completion. It ends with the token of `end`, or with
    that text spelled in pieces, since a reader of the reply cannot tell the two apart.
    """
    end_token = vocabulary.specials.get(end)
    inner = sorted(set(vocabulary.special_token_ids) - vocabulary.end_token_ids - {end_token})
    any_inner = f" | <[{','.join(map(str, inner))}]>" if inner else ""
    closing = "spelled_end" if end_token is None else f"(spelled_end | <[{end_token}]>)"
    return "\n".join(
        [
            "start: " + ("thought" if start is None else f"({_marker(start, vocabulary)} thought)?") + " @answer",
            f"thought: (TEXT{any_inner})* {closing} LINE_ENDS?",
            "TEXT: /(?s:.+)/",
            f"spelled_end[lazy]: /(?s:.*)/ {literal(end)}",
            r"LINE_ENDS: /\n{1,3}/",
        ]
    )


def cause_of(error: str, *, with_position: bool = False) -> str:
    """llguidance's error on one line, without the Lark that it quotes. A position helps only in the user's own Lark."""
    lines = [
        line for line in error.replace("<non-verbose/>", "").splitlines() if not re.match(r" +(\d+ \| |\^+$)", line)
    ]
    cause = " ".join(" ".join(lines).split())
    cause = re.sub(r"^(?:at )?(\d+)\((\d+)\): ", r"line \1, column \2: " if with_position else "", cause)
    for theirs, ours in _REWORDINGS.items():
        cause = re.sub(theirs, ours, cause)
    half = _LONGEST_CAUSE // 2  # The reason often follows a long pattern.
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[:half]} ... {cause[-half:]}"


def _refusal(label: str, cause: str) -> InvalidArgument:
    is_for_strictness = re.search("cannot be enforced|oneOf|look-?around|min/maxProperties|not disjoint", cause)
    remedy = "change it, or turn a schema's strict off" if is_for_strictness else "change it"
    return InvalidArgument(f"{label} cannot be used ({cause}): {remedy}")
