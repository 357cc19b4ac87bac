"""The official clients against a server process with the real model."""

import json
from typing import Literal

import pytest

from serving import server_process

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for /v1/completions.

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "smol", "temperature": 0}


@pytest.fixture(scope="module")
def client(real_model, device, tmp_path_factory):
    options = ["--device", device, "--served-model-name", "smol", "--api-key", "sesame", "--kv-cache-tokens", 4096]
    with (
        server_process(tmp_path_factory.mktemp("server") / "log", real_model, *options) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0) as client,
    ):
        yield client


def test_chat(client):
    answer = client.chat.completions.create(messages=QUESTION, max_completion_tokens=40, logprobs=True, **ASK)
    type(answer).model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert len(choice.logprobs.content) == answer.usage.completion_tokens

    *chunks, last = client.chat.completions.create(
        messages=QUESTION, max_completion_tokens=40, stream=True, stream_options={"include_usage": True}, **ASK
    )
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert (last.choices, last.usage.total_tokens) == ([], answer.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_completions(client):
    body = {"prompt": "1, 2, 3, 4,", "stop": " 7", **ASK}
    answer = client.completions.create(logprobs=1, **body)
    type(answer).model_validate(answer.to_dict())
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (" 5, 6,", "stop")
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **body)) == " 5, 6,"


def test_a_harness_can_score_continuations(client):
    prompts = ["The capital of France is Paris", "The capital of France is Rome"]
    right, wrong = client.completions.create(prompt=prompts, echo=True, max_tokens=0, logprobs=1, **ASK).choices
    assert ("".join(right.logprobs.tokens), right.logprobs.text_offset[-1]) == (prompts[0], prompts[0].rindex(" "))
    assert right.logprobs.token_logprobs[-1] > wrong.logprobs.token_logprobs[-1] + 1


def test_a_schema_and_a_forced_call(client):
    pytest.importorskip("llguidance")

    class Capital(openai.BaseModel):
        model_config = {"extra": "forbid"}  # noqa: RUF012 - pydantic declares the type
        city: Literal["Paris", "Rome"]

    answer = client.chat.completions.parse(messages=QUESTION, response_format=Capital, max_tokens=40, **ASK)
    assert answer.choices[0].message.parsed.city == "Paris"

    tools = [openai.pydantic_function_tool(Capital)]
    with client.chat.completions.stream(
        messages=QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False, **ASK
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("Capital", {"city": "Paris"})
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "Right"}]
    assert client.chat.completions.create(messages=history, max_tokens=2, **ASK).usage.completion_tokens > 0


def test_models_and_errors(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("smol").id] == ["smol"]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(prompt="a", suffix="b", stream=True, **ASK)
    assert (refusal.value.param, refusal.value.type) == ("suffix", "invalid_request_error")


def test_responses_and_messages_answer_as_chat_does(client):
    anthropic = pytest.importorskip("anthropic")
    expected = client.chat.completions.create(messages=QUESTION, max_completion_tokens=40, **ASK)
    with client.responses.stream(input=QUESTION, max_output_tokens=40, **ASK) as stream:
        response = stream.get_final_response()
    with (
        anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="sesame") as other,
        other.messages.stream(model="smol", messages=QUESTION, max_tokens=40, extra_body={"temperature": 0}) as stream,
    ):
        message = stream.get_final_message()
    assert response.output_text == message.content[0].text == expected.choices[0].message.content
    assert response.usage.output_tokens == message.usage.output_tokens == expected.usage.completion_tokens
    cached = message.usage.cache_read_input_tokens
    assert response.usage.input_tokens == cached + message.usage.input_tokens == expected.usage.prompt_tokens
    assert response.usage.input_tokens_details.cached_tokens == cached > 0
