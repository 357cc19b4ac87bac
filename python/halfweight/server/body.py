"""Receives a request's body and parses its JSON, within limits that keep the GIL and the memory free for others."""

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any

from halfweight.server import limits
from halfweight.server.errors import ApiError
from halfweight.server.exchange import Exchange

_LONG_TEXT = 64 << 10
_TOKEN_FIELDS = ("prompt", "tokens")


async def receive(exchange: Exchange, take_bytes: Callable[[int], None]) -> bytearray:
    headers = exchange.headers
    media_type = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if media_type != "application/json" or headers.get("content-encoding", "identity") != "identity":
        raise ApiError("the body must be uncompressed JSON: send `Content-Type: application/json`", status=415)
    too_large = f"the body is over the limit of {limits.BODY_BYTES:,} bytes: send less at once"
    if int(headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise ApiError(too_large, status=413)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for piece in exchange.body():
                if len(body) + len(piece) > limits.BODY_BYTES:
                    raise ApiError(too_large, status=413)
                take_bytes(len(piece))
                body += piece
    except TimeoutError:
        raise ApiError(f"the body took over {limits.BODY_SECONDS:g} s to arrive: send it again", status=408) from None
    return body


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return number


def _integer(text: str) -> int:
    if len(text) > limits.JSON_DIGITS:
        raise ApiError(f"the body's number {text:.20}... has over {limits.JSON_DIGITS} digits: give a smaller one")
    return int(text)


_STRICT_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, parse_int=_integer)
"""Refuses NaN and Infinity, which Python's default decoder accepts."""

_YIELDING_JSON = json.JSONDecoder(
    parse_float=_finite, parse_constant=_finite, parse_int=_integer, object_hook=lambda value: value
)
"""For long texts. The C decoder lets other threads run only when it calls Python code, so this adds an idle hook."""


def parse_json(body: bytes | bytearray, field: str | None = None) -> Any:
    """Parses JSON, and refuses it if it is over the limits of size and nesting or has invalid Unicode.

    `field` names the request's field that held the JSON as text, or is None for the whole body.
    """
    try:
        text = body.decode("utf-8-sig")
        if len(text) > limits.JSON_KEYS and (excess := _excess(text)):
            raise _too_many(excess)
        value = (_YIELDING_JSON if len(text) > _LONG_TEXT else _STRICT_JSON).decode(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(f"{field or 'the body'} is not valid JSON in UTF-8: {error}", field) from None

    rest = value
    if isinstance(value, dict):
        rest = dict(value)
        _check_values([rest.pop(name, None) for name in _TOKEN_FIELDS], most_integers=math.inf)
    _check_values(rest, limits.JSON_INTEGERS)
    return value


def _check_values(value: object, most_integers: float) -> None:
    integers = floats = 0
    level: list[Any] = [[value]]
    for _ in range(limits.NESTING + 1):
        inside = []
        for container in level:
            for item in (*container, *container.values()) if type(container) is dict else container:
                if (kind := type(item)) is int:
                    integers += 1
                elif kind is float:
                    floats += 1
                elif kind is dict or kind is list:
                    inside.append(item)
                elif kind is str and not item.isascii():
                    _check_unicode(item)
        if integers > most_integers:
            raise _too_many(f"{most_integers:,} integers besides its token ids")
        if floats > limits.JSON_FLOATS:
            raise _too_many(f"{limits.JSON_FLOATS:,} floating-point numbers")
        if not (level := inside):
            return
    raise _too_deep()


def _too_many(excess: str) -> ApiError:
    return ApiError(f"the body has over {excess}: send less at once")


def _too_deep() -> ApiError:
    return ApiError(f"the body is nested over {limits.NESTING} levels deep: flatten it")


def _excess(text: str) -> str | None:
    """Describes a limit that the JSON text exceeds, if any. It only counts characters, and parses nothing."""
    nodes = f"{limits.JSON_NODES:,} strings, lists and objects"
    text = text.replace("\\\\", "").replace('\\"', "")  # Now every quote begins or ends a string.
    if (strings := text.count('"') // 2) > limits.JSON_NODES:
        return nodes
    outside = "".join(text.split('"')[::2])
    if strings + outside.count("[") + outside.count("{") > limits.JSON_NODES:
        return nodes
    return f"{limits.JSON_KEYS:,} keys" if outside.count(":") > limits.JSON_KEYS else None


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ApiError(f"the body holds {half}, half of a surrogate pair: cut text between characters") from None
