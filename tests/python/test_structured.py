"""Constrained decoding. The tiny model's text is noise, so whatever order it has comes from the masks."""

import asyncio
import json
import re
import sys
import threading

import pytest

from checkpoints import write_sentencepiece_tokenizer
from family_checkpoints import write_chatglm_tokenizer
from halfweight import LLM, AsyncLLM, Error, InvalidArgument, SamplingParams, StructuredOutputsParams
from halfweight.grammar import Constraint, GrammarCompiler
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
    ],
    ids=["schema", "schema text", "regex", "choice", "lark", "gbnf"],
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
    tokenizer = Tokenizer(write(tmp_path))
    compiler = GrammarCompiler(tokenizer, [tokenizer.eos_token_id or 2])
    constraint = compiler.compile(StructuredOutputsParams(choice=["the é cat"])).copy()
    tokens, mask = [], constraint.first_mask
    while (token := int.from_bytes(mask, "little").bit_length() - 1) not in tokenizer.special_token_ids:
        tokens.append(token)
        mask = constraint.mask_after(token)
    assert tokenizer.decode_continuation(tokens) == "the é cat"


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"$ref": "#/missing"}}, "missing"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": "{"}, "EOF"),
        ({"json": {"const": {1, 2}}}, "set"),
        ({"regex": "(a"}, "regex"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"choice": []}, "choice"),
        ({}, "no field"),
        ({"regex": "a", "json_object": True}, "json_object and regex"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_a_bad_form_is_refused_in_one_line(llm, form, message):
    with pytest.raises(InvalidArgument, match=f"^structured_outputs .*{message}.*$"):
        llm.generate("Hi", constrained(**form))


def test_the_missing_extra_is_named(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InvalidArgument, match=r"halfweight\[structured\]"):
        llm.generate("Hi", constrained(json_object=True))


def test_a_slow_or_failing_mask_holds_up_only_its_own_request(served, monkeypatch):
    others_done = threading.Event()

    def stuck(*_):
        others_done.wait(120)
        raise Error("too complex")

    async def scenario():
        slow = await served.submit("Hi", constrained(n=1, json=SCHEMA))
        await anext(slow)
        plain = await (await served.submit("Hi", SamplingParams(ignore_eos=True))).collect()
        assert (plain[0].finished, slow.results[0].finished) == (True, False)
        others_done.set()
        return [(delta.finish_reason, delta.error) async for delta in slow]

    monkeypatch.setattr(Constraint, "mask_after", stuck)
    assert asyncio.run(scenario()) == [("error", "too complex")]
