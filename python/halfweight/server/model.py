"""The model behind a server: its engine, names, templates and defaults."""

import time
from typing import Any

from halfweight import AsyncLLM
from halfweight.server.errors import ApiError
from halfweight.server.fields import Fields
from halfweight.server.settings import Settings


class ServedModel:
    def __init__(self, llm: AsyncLLM, settings: Settings) -> None:
        self.llm = llm
        self.tokenizer = llm.get_tokenizer()
        self.context = llm.info.max_model_len
        self.device = f"{llm.info.device.name} ({llm.info.device_name})"
        self.names = list(settings.model_names)
        self._created = int(time.time())
        self.chat = llm.chat_format

    def named_in(self, fields: Fields) -> str:
        """Reads and checks a request's `model` field, which may be left out."""
        return self.find(fields.get("model", str) or self.names[0])

    def find(self, name: str) -> str:
        if name not in self.names:
            raise ApiError(
                f"there is no model {name!r:.100} here: ask for {self.names[0]!r}",
                "model",
                status=404,
                code="model_not_found",
            )
        return name

    def decode(self, token_ids: list[int], param: str) -> str:
        """The text of a client's token ids."""
        size = self.llm.info.vocab_size
        if (stray := next((token for token in token_ids if not 0 <= token < size), None)) is not None:
            raise ApiError(f"{param} holds the token id {stray}: give this model's, from 0 to {size - 1}", param)
        return self.tokenizer.decode(token_ids)

    def card(self, name: str) -> dict[str, Any]:
        return {
            "id": self.find(name),
            "object": "model",
            "created": self._created,
            "owned_by": "halfweight",
            "max_model_len": self.context,
        }
