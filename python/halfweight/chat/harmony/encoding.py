"""Loads openai-harmony's encoding from a model's own vocabulary.

The library downloads the vocabulary o200k_base unless an environment variable names a folder that holds it. gpt-oss's
tokenizer has the same tokens in the same order, so the file is written from those, and the library checks its hash.
"""

import base64
import os
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from halfweight.errors import Error, first_line
from halfweight.vocabulary.interface import Vocabulary, spelled_bytes

if TYPE_CHECKING:
    import openai_harmony

Encoding: TypeAlias = "openai_harmony.HarmonyEncoding"

_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_ORDINARY_TOKENS = 199_998
_CONTROL_TOKENS = {"<|channel|>": 200_005, "<|message|>": 200_008}

_lock = threading.Lock()
_loaded: "Encoding | None" = None  # The library knows only one vocabulary, so one encoding serves all models.


def load_encoding(vocabulary: Vocabulary) -> "Encoding | None":
    """None unless the vocabulary is gpt-oss's."""
    global _loaded
    if any(vocabulary.token_to_id(token) != number for token, number in _CONTROL_TOKENS.items()):
        return None
    with _lock:
        _loaded = _loaded or _load(vocabulary)
        return _loaded


def _load(vocabulary: Vocabulary) -> Encoding:
    import openai_harmony  # It brings pydantic, which only this model needs.

    tokens = (spelled_bytes(vocabulary.id_to_token(number)) for number in range(_ORDINARY_TOKENS))
    lines = (b"%b %d\n" % (base64.b64encode(token), number) for number, token in enumerate(tokens))
    with tempfile.TemporaryDirectory(prefix="halfweight-") as folder:
        Path(folder, "o200k_base.tiktoken").write_bytes(b"".join(lines))
        users_folder, os.environ[_FOLDER_VARIABLE] = os.environ.get(_FOLDER_VARIABLE), folder
        try:
            return openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        except openai_harmony.HarmonyError as error:
            raise Error(
                f"the tokenizer has gpt-oss's control tokens, but not all its other tokens ({first_line(error):.60}): "
                "name gpt-oss's own with the tokenizer option"
            ) from None
        finally:
            if users_folder is None:
                del os.environ[_FOLDER_VARIABLE]
            else:
                os.environ[_FOLDER_VARIABLE] = users_folder
