"""In every style, the grammar of a forced call, the text of a past call and the parser agree on the arguments."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_models import TEMPLATES, message, write_chat_tokenizer
from halfweight import InvalidArgument, SamplingParams
from halfweight.chat import Chat, ToolChoice
from halfweight.grammar.spec import GrammarSpec
from halfweight.tokenizer import Tokenizer

FAMILIES = ["qwen3.5", "olmo3", "phi4-mini", "granite3.1", "mistral3"]
TAGS = ["<tool_call>", "</tool_call>", "<|tool_call|>", "<|/tool_call|>", "[TOOL_CALLS]", "[ARGS]", "</function_calls>"]
SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "text": {"type": "string", "description": "Any text."},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "count": {"type": "integer", "minimum": 3, "maximum": 9},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        "again": {"$ref": "#/properties/count"},
        "is sure": {"type": "boolean"},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["1", "true", '"']}},
}
DICTIONARY = {"type": "object", "additionalProperties": {"type": "boolean"}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_chat_tokenizer(tmp_path_factory.mktemp("tokenizer"), "hermes", TAGS, special=True))


def prepare(tokenizer, family, schema=SCHEMA, strict=True):
    tools = [{"type": "function", "function": {"name": "keep", "parameters": schema, "strict": strict}}]
    chat = Chat(tokenizer, TEMPLATES[family])
    choice = ToolChoice(required=True, several=False)
    return chat.prepare([message("user", "Hi")], tools=tools, tool_choice=choice, reasoning_effort="none")


def arguments_in(prompt, text, **options):
    _, content, (call,) = prompt.reply_parser(**options).add(text, last=True)
    assert content == ""
    return json.loads(call.arguments)


def matcher_of(prompt, tokenizer):
    pytest.importorskip("llguidance")
    from halfweight.grammar.translation import compile_matcher
    from halfweight.grammar.vocabulary import GrammarVocabulary

    vocabulary = GrammarVocabulary(tokenizer.vocabulary.grammar_source(), tokenizer.token_count, [1])
    constraint = prompt.sampling_params(SamplingParams()).structured_outputs
    constraint.thought_start = constraint.thought_end = None
    return compile_matcher(GrammarSpec.of(constraint).data, vocabulary)


def random_reply(start, tokenizer, chance):
    """A text of the grammar. Its strings are of the characters of closing tags, so they end, and often nearly do."""
    liked = tokenizer.encode('\n</parameter>\n"=,)]}1', add_special_tokens=False)
    matcher, tokens = start.deep_copy(), []
    while not matcher.is_accepting():
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        allowed = [token for token in range(tokenizer.token_count) if mask >> token & 1]
        if len(allowed) > 40:
            length = chance.choice([1, 5, 14])
            offered = liked[:length] if chance.random() < 0.5 else [chance.choice(liked)]
        else:
            offered = [chance.choice(allowed)]
        tokens += offered[: matcher.try_consume_tokens(offered)]
    return tokenizer.decode(tokens)


@pytest.mark.parametrize("schema", [SCHEMA, DICTIONARY], ids=["properties", "dictionary"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_forced_call_is_read_as_arguments_of_its_schema(tokenizer, family, schema):
    validator = pytest.importorskip("jsonschema").Draft202012Validator(schema)
    prompt, chance = prepare(tokenizer, family, schema), random.Random(0)
    start, names = matcher_of(prompt, tokenizer), set()
    for _ in range(50):
        arguments = arguments_in(prompt, random_reply(start, tokenizer, chance), is_constrained=True)
        validator.validate(arguments)
        names |= arguments.keys()
    assert names >= schema.get("properties", {}).keys()


TEXTS = st.lists(st.sampled_from(["a", "1", "true", "\n", " ", '"', "'", "\\", ")", ",", "é", "<", "{}"])).map("".join)
UNITS = st.sampled_from(SCHEMA["$defs"]["unit"]["enum"])
ARGUMENTS = st.fixed_dictionaries(
    {"text": TEXTS | st.just("null"), "count": st.integers(3, 9)},
    optional={
        "note": TEXTS | st.none(),
        "unit": UNITS,
        "code": TEXTS | st.just("123"),
        "units": st.lists(UNITS, max_size=2),
        "is sure": st.booleans(),
    },
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=30)
@given(ARGUMENTS)
def test_arguments_are_read_as_they_were_written(tokenizer, family, arguments):
    prompt = prepare(tokenizer, family)
    assert arguments_in(prompt, prompt.callables.style.write([("keep", arguments)])) == arguments


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "object"}, "{'a': [1]}", {"a": [1]}),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": "string", "minLength": 1}, '"a\\n"', '"a\\n"'),
        ({"type": ["string", "array"]}, "'a'  # Python", "'a'  # Python"),
        ({"enum": ["a"]}, '"a"', "a"),
        ({}, "1.5", 1.5),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": 7, "anyOf": 7, "enum": 7}, "a", "a"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(tokenizer, schema, text, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}
    prompt = prepare(tokenizer, "qwen3.5", {"properties": {"a": schema}, "$defs": {"loop": loop}})
    assert arguments_in(prompt, prompt.callables.style.write([("keep", {"a": text})])) == {"a": value}


def test_a_strict_tool_is_refused_if_its_parameters_cannot_be_enforced_one_by_one(tokenizer):
    schema = {**SCHEMA, "oneOf": [{"required": ["note"]}, {"required": ["unit"]}]}
    assert not matcher_of(prepare(tokenizer, "qwen3.5", schema, strict=False), tokenizer).is_error()
    with pytest.raises(InvalidArgument, match=r"the tool 'keep' cannot be used \(oneOf cannot be enforced"):
        matcher_of(prepare(tokenizer, "qwen3.5", schema), tokenizer)


def test_definitions_that_many_parameters_share_cannot_make_a_huge_grammar(tokenizer):
    properties = {f"p{number}": {"$ref": "#/$defs/a"} for number in range(5000)}
    schema = {"properties": properties, "$defs": {"a": {"type": "integer", "description": "a" * 1_000_000}}}
    with pytest.raises(InvalidArgument, match="the tools' grammar has over 4,194,304 bytes"):
        prepare(tokenizer, "qwen3.5", schema).sampling_params(SamplingParams())
