"""Renders a conversation so that the template shows all of it, and says so once if that took a large rewrite."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from halfweight.chat.fitting import find_rewrites, rewritten
from halfweight.chat.messages import Conversation
from halfweight.chat.rewrites import Dialect, system_as_user, tools_as_text
from halfweight.chat.sandbox import TemplateRefusal
from halfweight.chat.template import Template

_log = logging.getLogger("halfweight")


def render_all(
    template: Template, conversation: Conversation, variables: Mapping[str, Any], dialect: Dialect
) -> tuple[str, bool]:
    """The prompt, and whether the tools are described in its system message rather than by the template."""
    rewrites = find_rewrites(template.source, conversation, {**template.special_tokens, **variables}, dialect)
    described_tools = tools_as_text in rewrites
    if described_tools:
        _say_once(
            template.source,
            "the chat template has no place for tools, so they are listed in the system message, and the model is "
            f"asked for calls in the style {dialect.style.name}: it may not have been trained to make them",
        )
    if system_as_user in rewrites:
        _say_once(template.source, "the chat template has no system role, so the system message goes into the user's")
    try:
        return template.render(rewritten(conversation, rewrites, dialect), variables), described_tools
    except TemplateRefusal:
        if described_tools or not conversation.tools:
            raise
    # A template that walks through the tools' schemas can fail on valid ones, as Hermes' does on the type "null".
    return render_all(template, tools_as_text(conversation, dialect), variables, dialect)[0], True


@functools.lru_cache(maxsize=64)
def _say_once(_source: str, notice: str) -> None:
    _log.warning("%s", notice)
