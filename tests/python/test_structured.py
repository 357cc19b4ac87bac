"""Constrained decoding. The tiny model's text is noise, so whatever order it has comes from the masks."""

import asyncio
import json
import re
import sys
import uuid

import pytest

from checkpoints import write_model, write_sentencepiece_tokenizer
from family_checkpoints import write_chatglm_tokenizer
from halfweight import LLM, AsyncLLM, InvalidArgument, SamplingParams, StructuredOutputsParams
from halfweight.grammar import json_schema, literal, marker
from halfweight.tokenizer import Tokenizer

pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tiny_model, device):
    return LLM(tiny_model, device=device, kv_cache_tokens=512, max_num_seqs=8)


@pytest.fixture(scope="module")
def served(tiny_model, device):
    with AsyncLLM(tiny_model, device=device, kv_cache_tokens=512, max_num_seqs=8) as served:
        yield served


def constrained(n=4, **form):
    return SamplingParams(n=n, max_tokens=200, seed=1, structured_outputs=StructuredOutputsParams(**form))


def is_person(text):
    person = json.loads(text)
    return list(person) == ["name", "age"] and len(person["name"]) <= 5 and 0 <= person["age"] <= 99


@pytest.mark.parametrize(
    ("form", "accepts"),
    [
        ({"json": SCHEMA}, is_person),
        ({"json": json.dumps(SCHEMA)}, is_person),
        ({"regex": r"[a-f]{3}-[0-9]{2}"}, re.compile(r"[a-f]{3}-[0-9]{2}").fullmatch),
        ({"choice": ["yes", 'né "no"']}, {"yes", 'né "no"'}.__contains__),
        ({"grammar": f'start: "call " %json {json.dumps(SCHEMA)}'}, lambda text: is_person(text.removeprefix("call "))),
        ({"grammar": 'root ::= word "!"\nword ::= "yes" | "no"'}, {"yes!", "no!"}.__contains__),
        ({"grammar": "\n" * 50_000 + r'root ::= "\u00e9\u0022\\u" [\u00e0]'}, {'é"\\uà'}.__contains__),
        ({"grammar": 'root ::= "a |" # b\n  | "#" [#]\n\n  | "c"'}, {"a |", "##", "c"}.__contains__),
    ],
    ids=["schema", "schema text", "regex", "choice", "lark", "gbnf", "gbnf escapes", "gbnf alternatives"],
)
def test_every_completion_has_the_form(llm, served, form, accepts):
    async def serve():
        return await (await served.submit("Hi", constrained(**form))).collect()

    for (result,) in (llm.generate("Hi", constrained(**form)), asyncio.run(serve())):
        assert [output.finish_reason for output in result.outputs] == ["stop"] * 4
        assert all(accepts(output.text) for output in result.outputs)


def test_the_real_model_writes_an_object_when_asked_for_prose(real_model, device):
    llm = LLM(real_model, device=device, kv_cache_tokens=512, max_num_seqs=1)
    params = constrained(n=1, json_object=True)
    params.logit_bias = {llm.get_tokenizer().encode(end)[0]: 12 for end in ('"', "}")}  # To keep it short.
    (output,) = llm.chat([{"role": "user", "content": "Tell a story."}], params)[0].outputs
    assert isinstance(json.loads(output.text), dict)


@pytest.mark.parametrize("write", [write_sentencepiece_tokenizer, write_chatglm_tokenizer])
def test_a_sentencepiece_vocabulary_follows_a_grammar(tmp_path, write):
    folder = write(tmp_path)
    model = write_model(tmp_path / "model", vocab_size=Tokenizer(folder).token_count)
    (result,) = LLM(model, device="cpu", tokenizer=folder).generate("the", constrained(choice=["the é cat"]))
    assert {output.text for output in result.outputs} == {"the é cat"}


def texts(llm, params):
    return [output.text for output in llm.generate("Hi", params)[0].outputs]


@pytest.mark.parametrize(
    "text", ["strike </s> through", "<s>", "x\x7f\x00\x1b\n😀", '%halfweight {"marker": "</s>"}', ""]
)
def test_choices_and_constants_stay_text(llm, text):
    assert set(texts(llm, constrained(choice=[text]))) == {text}
    assert set(texts(llm, constrained(grammar=f"start: {literal(text)}"))) == {text}
    assert {json.loads(written) for written in texts(llm, constrained(json={"const": text}))} == {text}


def test_a_marker_is_its_token_if_there_is_one(llm):
    params = constrained(n=1, grammar=f"start: {marker('<s>')} {marker('<x>')}")
    (output,) = llm.generate("Hi", params)[0].outputs
    assert (output.token_ids[0], output.text) == (llm.get_tokenizer().encode("<s>")[0], "<x>")


def test_thousands_of_choices_and_hundreds_of_properties_work(llm):
    choices = [f"item {number}" for number in range(5000)]
    assert set(texts(llm, constrained(choice=choices))) <= set(choices)
    fields = {f"p{number}": {"type": "null"} for number in range(600)}
    schema = {"type": "object", "properties": fields, "additionalProperties": False}
    assert {output.finish_reason for output in llm.generate("Hi", constrained(json=schema))[0].outputs} <= {
        "stop",
        "length",
    }


def test_of_more_tools_than_a_grammar_holds_those_that_are_not_strict_are_any_object(llm):
    def tools(strict):
        schemas = [{"type": "object", "properties": {f"p{i}": {} for i in range(30)}}] * 512
        calls = (f'"{i}:" {json_schema(schema, strict=strict, label="f")}' for i, schema in enumerate(schemas))
        return constrained(n=1, grammar="start: " + " | ".join(calls))

    assert re.match(r"\d+:\{", *texts(llm, tools(strict=False)))
    with pytest.raises(InvalidArgument, match=r"\(it is too large, with over 65,535 rules\): change it$"):
        texts(llm, tools(strict=True))


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def pet(kind):
    return {"type": "object", "properties": {"kind": {"const": kind, "default": kind}}, "additionalProperties": False}


def record(keys, **more):
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "null"}, **more}


@pytest.mark.parametrize(
    ("schema", "strict", "good", "bad"),
    [
        (record({"type": "string"}), True, {"a": None}, {"a": 1}),
        (record({"$ref": "#/$defs/K"}, **{"$defs": {"K": {"enum": ["a", "b"]}}}), True, {"b": None}, {"c": None}),
        (record({"type": "string", "pattern": "^x"}), True, {"xy": None}, {"y": None}),
        ({"type": "string", "format": "path"}, True, "/a", 1),
        ({"type": "string", "format": "date"}, False, "2024-02-03", "today"),
        ({"type": "string", "format": "uuid4"}, True, str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=1))),
        ({"oneOf": [pet("cat"), {"$ref": "#/$defs/D"}], "$defs": {"D": pet("dog")}}, True, {"kind": "dog"}, {}),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, True, -5, 2**63),
        ({"type": "number", "minimum": 0, "maximum": sys.float_info.max}, True, 2.5, -1),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, False, [1, 2], ["a"]),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, False, "-1.5", "one"),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, True, "-1.5", "-."),
        ({"type": "string", "pattern": r"^(?=.*\d)\b[a-z\d]+$"}, False, "a1", "A"),
        ({"type": "string", "pattern": ZOD_EMAIL}, True, "a.b@c.org", "a..b@c.org"),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, True, "a@c.org", ".a@c.org"),
        ({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}, True, "10:30", "10:30:00Z"),
        ({"type": "number", "minimum": 5e-324}, True, 0.001, 0),
        ({"type": "number", "minimum": -5e-324}, True, 0, -0.001),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, False, 1.5, "a"),
        ({"type": "object", "patternProperties": {"^a": {"const": 1}, "b": {"const": 2}}}, False, {"a": 1}, []),
        (
            {"type": "object", "properties": {"format": {"const": {"format": "x"}}}},
            False,
            {"format": {"format": "x"}},
            1,
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_pydantic_and_zod_write_is_enforced(llm, schema, strict, good, bad):
    from halfweight.grammar.spec import GrammarSpec
    from halfweight.grammar.translation import compile_matcher
    from halfweight.grammar.vocabulary import GrammarVocabulary

    tokenizer = llm.get_tokenizer()
    vocabulary = GrammarVocabulary(
        tokenizer.vocabulary.grammar_source(), tokenizer.token_count, [tokenizer.eos_token_id]
    )
    embedded = f"start: {json_schema(schema, strict=strict, label='x')}"
    for form in (StructuredOutputsParams(json=schema, strict=strict), StructuredOutputsParams(grammar=embedded)):
        for value, is_valid in ((good, True), (bad, False)):
            matcher = compile_matcher(GrammarSpec.of(form).data, vocabulary)
            tokens = tokenizer.encode(json.dumps(value), add_special_tokens=False)
            assert (matcher.consume_tokens(tokens) and matcher.is_accepting()) == is_valid


@pytest.mark.parametrize(("start", "end"), [(None, "!"), ("?", "!"), (None, "<s>")])
def test_a_grammar_binds_the_answer_and_not_the_thought(llm, start, end):
    params = constrained(n=24, choice=["yes", "no"], thought_start=start, thought_end=end)
    params.logit_bias = {llm.get_tokenizer().encode(end)[-1]: 16, llm.get_tokenizer().eos_token_id: 60}
    params.temperature = 5
    params.skip_special_tokens = False
    replies = [text.rpartition(end) for text in texts(llm, params)]
    assert {answer.lstrip("\n") for _, _, answer in replies} == {"yes", "no"}
    assert any(len(thought) > 3 for thought, _, _ in replies)
    assert {bool(mark) for _, mark, _ in replies} == ({True, False} if start else {True})
    assert all(thought.startswith(start or "") for thought, mark, _ in replies if mark)


def test_min_tokens_puts_off_the_end_for_as_long_as_the_grammar_allows(llm):
    params = constrained(regex="[ab]{1,6}")
    params.logit_bias = {llm.get_tokenizer().eos_token_id: 100}
    for least, length in [(0, 1), (4, 4), (9, 6)]:
        params.min_tokens = least
        assert set(map(len, texts(llm, params))) == {length}


def test_a_batch_may_have_more_grammars_than_the_cache_holds(llm):
    words = [str(number) for number in range(40)]
    results = llm.generate(words, [constrained(n=1, choice=[word]) for word in words])
    assert [result.outputs[0].text for result in results] == words


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"$ref": "#/missing"}}, "missing"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": "{"}, "Expecting"),
        ({"json": '[{"oneOf": [{"$ref": "#/a/b"}]}]'}, "not an object"),
        ({"json": {"const": {1, 2}}}, "set"),
        ({"regex": "(a"}, "regex"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"json": {"type": "string", "pattern": "(?=a)"}}, "look-around.*strict"),
        ({"grammar": "root ::= other"}, "other"),
        ({"choice": ["\ud800"]}, "Unicode"),
        ({"choice": []}, "choice"),
        ({}, "no field"),
        ({"regex": "a", "json_object": True}, "json_object and regex"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_a_bad_form_is_refused_in_one_line(llm, form, message):
    with pytest.raises(InvalidArgument, match=f"^structured_outputs .*{message}.*$"):
        llm.generate("Hi", constrained(**form))


def test_an_error_speaks_of_what_the_user_wrote(llm):
    tool = json_schema({"type": "array", "uniqueItems": True}, strict=True, label="the tool 'f'")
    for form, message in [
        ({"grammar": f'start: "a" tool\ntool: {tool}'}, r"^the tool 'f' cannot be used \(.*uniqueItems\"\]\)"),
        ({"regex": "(a", "label": "guided_regex"}, r"^guided_regex (?!.*(start|line)).*unclosed group"),
        ({"grammar": "start: a\na: b"}, r"line 2, column \d+: unknown name"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            llm.generate("Hi", constrained(**form))
    with pytest.raises(InvalidArgument, match=r"^prompt 1: "):
        llm.generate(["a", "b"], [constrained(regex="a"), constrained(regex="(")])


def test_the_missing_extra_is_named(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InvalidArgument, match=r"halfweight\[structured\]"):
        LLM(tiny_model, device="cpu").generate("Hi", constrained(json_object=True))
