"""Runs a chat template, which is a program from a checkpoint: in Jinja's sandbox, within limits of time and size.

Templates get the settings and helpers that transformers gives them.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from halfweight.errors import InvalidArgument

MAX_SECONDS = 3.0
"""The longest rendering, in its thread's CPU time, so that the limit does not tighten on a busy machine."""
MAX_CHARACTERS = 32 << 20
"""The longest prompt, and the longest string that a template may build."""
_MAX_ITEMS = 1 << 20  # The longest list.
_MAX_BITS = 1 << 14  # The largest integer.

# The filters and string methods whose result can be far larger than their input.
_GROWING = frozenset(
    {"batch", "center", "expandtabs", "format", "indent", "join", "ljust", "replace", "rjust", "slice", "zfill"}
)
# A field of a format whose width has eight digits, or comes from an argument.
_WIDE_FIELD = re.compile(r"[%:]\D{0,3}\d{8}|%\W{0,3}\*|\{\w*:[^{}]{0,3}\{")


class TemplateRefusal(InvalidArgument):
    """The template raised an error, or failed as a program can."""


class _OverLimitError(Exception):
    pass


class _Clock:
    """Enforces `MAX_SECONDS` on one rendering."""

    def __init__(self) -> None:
        self._cpu_deadline = time.thread_time() + MAX_SECONDS
        self._next_look = time.monotonic() + MAX_SECONDS  # The CPU clock takes a system call, so it is read rarely.

    def check(self) -> None:
        if time.monotonic() > self._next_look:
            left = self._cpu_deadline - time.thread_time()
            if left <= 0:
                raise _OverLimitError(f"ran for over {MAX_SECONDS:g} s")
            self._next_look = time.monotonic() + left


_clock: ContextVar[_Clock] = ContextVar("clock")


def _check_size(size: int, most: int = MAX_CHARACTERS, unit: str = "characters") -> None:
    if size > most:
        raise _OverLimitError(f"made a value of over {most:,} {unit}")


def _check_length(value: object, length: int) -> None:
    """Checks `length` against the limit for strings or for lists, by the type of `value`."""
    if isinstance(value, str):
        _check_size(length)
    else:
        _check_size(length, _MAX_ITEMS, "items")


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses a call of one of `_GROWING` if its result, estimated as widest argument x repeats, is too large."""
    if name == "format":
        if _WIDE_FIELD.search(str(subject)):
            raise _OverLimitError("formats a field of unbounded width")
        return
    places = 1
    if name == "join":
        _check_size(sum(len(item) for item in subject if isinstance(item, str)))
        places = len(subject)
    elif name == "replace":
        places = str(subject).count(str(arguments[0]))
    elif name in ("indent", "expandtabs"):
        places += str(subject).count("\n" if name == "indent" else "\t")
    widths = (len(item) if isinstance(item, str) else item for item in arguments if isinstance(item, str | int))
    _check_length([] if name in ("batch", "slice") else "", places * max(widths, default=0))


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters their context first.

    @functools.wraps(function)
    def bounded(*arguments: Any, **keywords: Any) -> Any:
        subject, *rest = arguments[start:]
        subject = list(subject) if name == "join" else subject
        _check_growth(name, subject, [*rest, *keywords.values()])
        return function(*arguments[:start], subject, *rest, **keywords)

    return bounded


def _concatenate(parts: Iterable[object]) -> str:
    texts, size = [], 0
    for text in map(str, parts):
        size += len(text)
        _check_size(size)
        texts.append(text)
    return "".join(texts)


def _timed(items: Iterable[object] | None) -> Iterator[object]:
    """Checks the time before each item of a loop. None counts as empty, since Hermes' template loops over it."""
    check = _clock.get().check
    for item in () if items is None else items:
        check()
        yield item


class _AddChecks(jinja2.visitor.NodeTransformer):
    """Sends loops and `~`, for which the sandbox has no hooks, through filters that check the limits."""

    def visit_For(self, node: nodes.For) -> nodes.Node:  # noqa: N802 - Jinja's name
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:  # noqa: N802 - Jinja's name
        self.generic_visit(node)
        return nodes.Filter(nodes.List(node.nodes), "_concatenate", [], [], None, None, lineno=node.lineno)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concatenate)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _clock.get().check()
        if isinstance(text := getattr(function, "__self__", None), str) and function.__name__ in _GROWING:
            if function.__name__ == "join":
                arguments = (list(arguments[0]),)
                _check_growth("join", arguments[0], [text])
            else:
                _check_growth(function.__name__, text, [*arguments, *keywords.values()])
        return super().call(context, function, *arguments, **keywords)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (wrapper := super().wrap_str_format(value)) is not None:
            _check_growth("format", value.__self__, [])
        return wrapper

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if operator in ("*", "**"):
                bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                _check_size(bits, _MAX_BITS, "bits")
        elif operator == "+":
            if isinstance(left, str | list | tuple) and isinstance(right, str | list | tuple):
                _check_length(left, len(left) + len(right))
        elif operator == "*":
            repeated, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(repeated, len(repeated) * times)
        elif operator == "%" and isinstance(left, str):
            _check_growth("format", left, [])
        return self.binop_table[operator](left, right)


class _Namespace(jinja2.utils.Namespace):
    """Holds no name that starts with an underscore: Python and Jinja look up such names on any object."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"the name {name!r} in a namespace is unsafe")
        super().__setitem__(name, value)


def _namespace(*arguments: Any, **keywords: Any) -> _Namespace:
    namespace = _Namespace()
    for name, value in dict(*arguments, **keywords).items():
        namespace[name] = value
    return namespace


class _DictMaker:
    """Stands in for the class `dict`, whose unbound methods would change values that the sandbox keeps immutable."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> dict[Any, Any]:
        return dict(*arguments, **keywords)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares the type

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter as transformers defines it. Jinja's own would escape HTML and sort keys."""
    if isinstance(indent, int):
        _check_size(indent, 64, "spaces of indentation")
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    _check_size(len(text))
    return text


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    filters = environment.filters
    filters |= {name: _bounded_filter(name, filters[name]) for name in _GROWING & filters.keys()}
    filters |= {"tojson": _to_json, "_timed": _timed, "_concatenate": _concatenate}
    del environment.globals["lipsum"]  # It writes as much filler as it is asked for.
    environment.globals |= {
        "dict": _DictMaker(),
        "namespace": _namespace,
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().astimezone().strftime(pattern),
    }
    tree = _AddChecks().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def render(source: str, variables: Mapping[str, object]) -> str:
    """The variables must be of JSON's types alone, so that the template reaches no method of a caller's objects."""
    _clock.set(_Clock())
    try:
        return _compile(source).render(variables)
    except _OverLimitError as error:
        raise InvalidArgument(f"the chat template {error}: shorten the conversation, or use another template") from None
    except Exception as error:  # A template is a program, and can fail as one.
        raise TemplateRefusal(f"the chat template refused the conversation: {error!s:.500}") from error
