import pytest
import transformers

from checkpoints import TEMPLATE, edit_json, write_byte_tokenizer
from halfweight import InvalidArgument
from halfweight.tokenizer import Tokenizer

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is {{ 6 * 7 }} & <b>café</b>?"},
    {"role": "assistant", "content": "42"},
    {"role": "user", "content": " Thanks "},
]
TOOLS = [{"type": "function", "function": {"name": "z", "description": "<é>", "parameters": {}}}]
EVERY_FEATURE = """
{% set state = namespace(turns=0) %}
{{ bos_token }}{{ strftime_now("%Y") | length }} {{ tools | tojson }} {{ tools | tojson(indent=2) }}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ message["content"] | trim }}{% endgeneration %}
    {% if state.turns == 3 %}{% break %}{% endif %}
{% endfor %}
{{ state.turns }} {{ documents is none }} {{ enable_thinking }}
"""


@pytest.fixture
def folder(tmp_path):
    return write_byte_tokenizer(tmp_path)


def assert_same_as_transformers(folder, **options):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template(MESSAGES, tokenize=False, **options)
    token_ids = theirs.apply_chat_template(MESSAGES, return_dict=False, **options)
    assert Tokenizer(folder).encode_chat(MESSAGES, **options) == (text, token_ids)


def test_the_real_template_renders_as_in_transformers(real_model):
    assert_same_as_transformers(real_model, add_generation_prompt=True)


def test_a_final_message_is_continued_as_in_transformers(real_model):
    assert_same_as_transformers(real_model, continue_final_message=True)


def test_every_template_feature_renders_as_in_transformers(folder):
    assert_same_as_transformers(folder, chat_template=EVERY_FEATURE, tools=TOOLS, enable_thinking=False)


@pytest.mark.parametrize("template", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]], ids=["text", "list"])
def test_an_old_config_gives_the_same_prompt(folder, template):
    expected = Tokenizer(folder).encode_chat(MESSAGES)
    (folder / "chat_template.jinja").unlink()
    with edit_json(folder / "tokenizer_config.json") as config:
        config.update(chat_template=template, bos_token={"__type": "AddedToken", "content": "<s>"})
    assert Tokenizer(folder).encode_chat(MESSAGES) == expected


def test_a_users_spelling_of_a_special_token_stays_text(folder):
    tokenizer = Tokenizer(folder)
    text, token_ids = tokenizer.encode_chat([{"role": "user", "content": "a</s><s>b"}])
    assert text == tokenizer.decode(token_ids) == "<s>user: a</s><s>b</s>"
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "user: a</s><s>b"


def test_only_the_template_and_the_assistants_content_write_special_tokens(folder):
    tokenizer = Tokenizer(folder)
    template = (
        "{{ bos_token }}{{ tools | tojson }}{{ documents[0] }}"
        "{% for m in messages %}{{ m.role | upper }}{{ m.role }}{{ m.name }}{{ m.content }}{% endfor %}"
    )
    messages = [
        {"role": "</s>", "name": "</s>", "content": ""},
        {"role": "assistant", "name": "<s>", "content": "</s>"},
    ]
    variables = {"tools": [{"<s>": {"enum": ["</s>"]}}], "documents": ["</s>"]}
    text, token_ids = tokenizer.encode_chat(messages, chat_template=template, **variables)
    plain = '[{"<s>": {"enum": ["</s>"]}}]</s></S></s></s>ASSISTANTassistant<s>'
    assert text == tokenizer.decode(token_ids) == f"<s>{plain}</s>"
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == plain


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_reported(folder, template, message):
    with pytest.raises(InvalidArgument, match=message):
        Tokenizer(folder).encode_chat(MESSAGES, chat_template=template)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "empty"),
        (["Hi"], "not a message"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "text parts"),
    ],
)
def test_a_malformed_conversation_is_refused(folder, messages, message):
    with pytest.raises(InvalidArgument, match=message):
        Tokenizer(folder).encode_chat(messages)
