"""Small chat templates with the habits of each family's real one, and conversations to try on them."""

import json

import tokenizers

from checkpoints import write_byte_tokenizer

TEMPLATES = {
    # Shows everything, and keeps a past thought only beside calls.
    "hermes": """
        {%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
        {%- for m in messages %}[{{ m.role }}]
            {%- if m.tool_calls and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}
            {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
        {%- endfor %}[assistant]""",
    # One call in a message, and no content beside it.
    "llama": """
        {%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
        {%- for m in messages %}<|start_header_id|>{{ m.role }}:
            {%- if "tool_calls" not in m %}{{ m.content }}
            {%- elif m.tool_calls | length != 1 %}{{ raise_exception("One call at a time") }}
            {%- else %}{{ m.tool_calls[0].function | tojson }}{% endif %}
        {%- endfor %}<|start_header_id|>assistant:""",
    # Strict turns, ids of nine characters, no empty reply, and the system message only in a last message of the user's.
    "mistral": """
        {%- set system = messages[0].content if messages[0].role == "system" %}
        {%- set turn = namespace(user=true) %}
        {%- if tools %}[AVAILABLE_TOOLS]{{ tools | map(attribute="function.name") | join(";") }}{% endif %}
        {%- for m in (messages[1:] if system else messages) %}
            {%- if m.tool_calls %}[TOOL_CALLS]
                {%- for call in m.tool_calls %}
                    {%- if call.id | length != 9 %}{{ raise_exception("Nine characters") }}{% endif %}
                    {{- call.id }}{{ call.function | tojson }}
                {%- endfor %}
            {%- elif m.role == "tool" %}
                {%- if m.tool_call_id | length != 9 %}{{ raise_exception("Nine characters") }}{% endif -%}
                [RESULT]{{ m.tool_call_id }}{{ m.content }}
            {%- elif m.role != ("user" if turn.user else "assistant") or not m.content %}
                {{- raise_exception("Roles must alternate") }}
            {%- else %}[{{ m.role }}]{{ system if loop.last and turn.user }}{{ m.content }}
                {%- set turn.user = not turn.user %}
            {%- endif %}
        {%- endfor %}""",
    # No place for tools or calls. Only the last system message counts, and the prompt opens the thought.
    "r1": """
        {{- messages | selectattr("role", "eq", "system") | map(attribute="content") | list | last }}
        {%- for m in messages if m.role in ("user", "assistant") %}[{{ m.role }}]{{ m.content }}{% endfor -%}
        [assistant]<think>""",
    # Nothing but a user and an assistant who take turns.
    "gemma": """
        {%- for m in messages %}
            {%- if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("Roles must alternate") }}{% endif -%}
            [{{ m.role }}]{{ m.content }}
        {%- endfor %}[assistant]""",
}
TEMPLATES["qwen3"] = TEMPLATES["hermes"] + "{% if enable_thinking is false %}<think></think>{% endif %}"
TEMPLATES["qwen3.5"] = """
    {%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
    {%- for m in messages %}[{{ m.role }}]{{ m.content }}
        {%- for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>
            {%- for name, value in call.function.arguments.items() %}<parameter={{ name }}>{{ value }}</parameter>
            {%- endfor %}</function></tool_call>
        {%- endfor %}
    {%- endfor %}[assistant]"""
TEMPLATES["olmo3"] = """
    {%- if tools %}<functions>{{ tools | tojson }}</functions>{% endif %}
    {%- for m in messages %}[{{ m.role }}]{{ m.content }}
        {%- for call in m.tool_calls %}<function_calls>{{ call.function.name }}({{ call.function.arguments }})
        {%- endfor %}
    {%- endfor %}[assistant]"""
# These write any role as it is, and have no place for past calls. Phi's takes tools only in the system message.
_ROLES = "{% for m in messages %}<|start_of_role|>{{ m.role }}:{{ m.content }}{% endfor %}"
TEMPLATES["granite3.1"] = (
    "{% if tools %}Use <|tool_call|>.<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}{% endif %}" + _ROLES
)
TEMPLATES["granite3.2"] = (
    "{% if thinking %}Write 'Here is my thought process:' and 'Here is my response:'.{% endif %}" + _ROLES
)
TEMPLATES["granite3.3"] = "{% if thinking %}Write <think></think><response></response>.{% endif %}" + _ROLES
TEMPLATES["phi4-mini"] = """
    {%- for message in messages %}[{{ message.role }}]{{ message.content }}
        {%- if "tools" in message %}<|tool|>{{ message['tools'] }}<|/tool|>{% endif %}
    {%- endfor %}[assistant]"""
TEMPLATES["mistral3"] = """
    {%- if messages[0].role != "system" %}Think between [THINK] and [/THINK].{% endif %}
    {%- if tools %}[AVAILABLE_TOOLS]{{ tools | map(attribute="function.name") | join(";") }}{% endif %}
    {%- for m in messages %}[{{ m.role }}]{{ m.content }}
        {%- for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
        {%- endfor %}
    {%- endfor %}"""

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {})
HERMES_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LLAMA_OSLO = '{"name": "weather", "parameters": {"city": "Oslo"}}'
MISTRAL_OSLO = '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]'
XML_OSLO = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
OLMO_OSLO = '<function_calls>weather(city="Oslo")</function_calls>'
LISTED_OSLO = MISTRAL_OSLO.removeprefix("[TOOL_CALLS]")


def write_chat_tokenizer(folder, family, tags=(), *, special=False):
    """Writes a tokenizer with the family's template, and a token for each byte and for each of `tags`."""
    path = str(write_byte_tokenizer(folder) / "tokenizer.json")
    (folder / "chat_template.jinja").write_text(TEMPLATES[family])
    backend = tokenizers.Tokenizer.from_file(path)
    backend.add_tokens([tokenizers.AddedToken(tag, special=special) for tag in tags])
    backend.save(path)
    return folder


def message(role, content, *cities):
    """A chat message, with a call of the tool `weather` for each city."""
    calls = [
        {
            "id": f"call_{city}_1",
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        for city in cities
    ]
    return {"role": role, "content": content, "tool_calls": calls}


def result(city, content):
    return {"role": "tool", "tool_call_id": f"call_{city}_1", "content": content}
