"""What the tests of the Responses and Messages APIs share: a model that thinks and calls tools, and their streams."""

import contextlib

from chat_models import HERMES_OSLO, WEATHER, write_chat_tokenizer
from checkpoints import write_model
from serving import server_thread, strict_json

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CONTEXT = 2048
KEY = "sesame"
AUTHORIZED = {"x-api-key": KEY}

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}{% for m in messages %}<s>{{ m.role }}"
    "{{ m.tool_call_id }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}{{ reasoning_effort }}{{ thinking_budget }}<s>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
"""Shows everything that it is given, so that a test sees in the prompt what a request was translated into."""

FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": WEATHER}
TURNS = [
    f"<think>Look.</think>Wait.\n{HERMES_OSLO}\n{HERMES_OSLO.replace('Oslo', 'Zürich')}",
    f"<think>Again.</think>{HERMES_OSLO}",
    '<think>Done.</think>It is "cold" ☃\u2028.',
]
"""The replies of a tool loop. The last has characters that JSON or a reader of lines could mangle."""
ANSWER = TURNS[-1].partition("</think>")[2]


def write_thinker(folder, tags=()):
    write_chat_tokenizer(write_model(folder, max_position_embeddings=CONTEXT), "qwen3", tags)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@contextlib.contextmanager
def recording_server(llm, key=KEY):
    """A server that has its `llm`, and in `prompts` each prompt that the engine was given."""
    submit, prompts = llm.submit, []

    async def recorded(given, *arguments, **keywords):
        prompts.extend(given)
        return await submit(given, *arguments, **keywords)

    llm.submit = recorded
    with server_thread(llm, api_key=key) as server:
        server.llm, server.prompts = llm, prompts
        yield server


def named_events(body):
    """The objects of a whole stream in which each event is named after its object's type."""
    *events, rest = body.decode("ascii").split("\n\n")
    assert rest == ""
    objects = []
    for event in events:
        name, data = event.split("\n")
        objects.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {objects[-1]['type']}"
    return objects


def last_prompt(server):
    return server.prompts[-1]["prompt"]


def prompt_of_chat(server, messages, **body):
    """The prompt that chat completions make of a conversation."""
    response = server.request("/v1/chat/completions", {"messages": messages, **body}, AUTHORIZED)
    assert response.status == 200, response.body
    return last_prompt(server)


def chat_loop(call_ids, results=("cold", "warm", "colder")):
    """The conversation before the last of `TURNS`, as chat messages."""

    def call(number, city):
        return {"id": call_ids[number], "function": {"name": "weather", "arguments": {"city": city}}}

    answers = [{"role": "tool", "tool_call_id": i, "content": text} for i, text in zip(call_ids, results, strict=True)]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "reasoning": "Look.",
            "content": "Wait.",
            "tool_calls": [call(0, "Oslo"), call(1, "Zürich")],
        },
        *answers[:2],
        {"role": "assistant", "reasoning": "Again.", "tool_calls": [call(2, "Oslo")]},
        answers[2],
    ]
