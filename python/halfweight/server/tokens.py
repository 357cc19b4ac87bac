"""vLLM's `/tokenize` and `/detokenize`."""

from typing import Any

from halfweight.server import limits
from halfweight.server.chat_request import read_conversation
from halfweight.server.errors import ApiError
from halfweight.server.fields import Fields
from halfweight.server.job import IGNORED, are_token_ids
from halfweight.server.json_pieces import array, numbers
from halfweight.server.model import ServedModel
from halfweight.vocabulary.long_text import LengthLimit, PromptTooLong


def _most_tokens(model: ServedModel) -> int:
    """The limit exceeds the context, since clients count tokens to learn how much they must cut."""
    return max(limits.TOKENIZED, 2 * model.context)


def tokenize(fields: Fields, model: ServedModel) -> dict[str, Any]:
    """The tokens are those of a completion or a chat with the same fields, because the same code reads them."""
    model.named_in(fields)
    with_texts = fields.get("return_token_strs", bool, False)
    limit, param = LengthLimit(_most_tokens(model)), "messages" if fields.has("messages") else "prompt"
    try:
        if param == "messages":
            token_ids = read_conversation(fields, model, limit).token_ids
        else:
            text, add_special_tokens = fields.need("prompt", str), fields.get("add_special_tokens", bool, True)
            fields.refuse_rest(IGNORED)
            _, token_ids = model.tokenizer.encode_prompt(text, limit, add_special_tokens=add_special_tokens)
    except PromptTooLong:
        raise ApiError(f"the text has over {limit.most:,} tokens: send it in parts", param) from None
    return {
        "count": len(token_ids),
        "max_model_len": model.context,
        "tokens": numbers(token_ids),
        "token_strs": array(map(model.tokenizer.convert_ids_to_tokens, token_ids), len(token_ids))
        if with_texts
        else None,
    }


def detokenize(fields: Fields, model: ServedModel) -> dict[str, Any]:
    model.named_in(fields)
    if not fields.has("tokens") or not are_token_ids(token_ids := fields.items("tokens", _most_tokens(model))):
        fields.refuse("tokens", "give a list of token ids")
    fields.refuse_rest(IGNORED)
    return {"prompt": model.decode(token_ids, "tokens")}
