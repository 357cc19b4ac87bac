"""The ways in which checkpoints store their tokens, behind one interface."""

from pathlib import Path
from typing import Any

from halfweight.files import read_json_object
from halfweight.vocabulary.chatglm import ChatGlm
from halfweight.vocabulary.hugging_face import Tokenizers, read_merges, read_tokenizer_json
from halfweight.vocabulary.interface import Vocabulary


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    settings = read_json_object(folder / "tokenizer_config.json")
    return read_json_object(folder / "special_tokens_map.json") | {k: v for k, v in settings.items() if v is not None}


def find_vocabulary(folder: Path) -> Vocabulary | None:
    """The other files do not say how text is split, so they count only for the families known to use them."""
    if (folder / "tokenizer.json").exists():
        return Tokenizers(read_tokenizer_json(folder, read_tokenizer_config(folder)))
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    has_pieces = (folder / "tokenizer.model").exists()
    if not (has_merges or has_pieces):
        return None
    config = read_tokenizer_config(folder)
    kind = config.get("tokenizer_class") or read_json_object(folder / "config.json").get("model_type")
    if has_merges and kind in ("GPT2Tokenizer", "GPT2TokenizerFast", "opt", None):
        return Tokenizers(read_merges(folder, config))
    if has_pieces and kind in ("ChatGLMTokenizer", "chatglm"):
        return ChatGlm(folder, config)
    return None
