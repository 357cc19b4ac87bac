import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from halfweight import InvalidArgument
from halfweight.cli.display import print_json, say
from halfweight.cli.options import EngineFlags, Json, Model, SamplingFlags


def _write(_prompt: int, _index: int, text: str) -> None:
    print(text, end="", flush=True)


def generate(
    model: Model,
    *,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")],
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 128,
    sampling: SamplingFlags,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Stream a completion of a prompt."""
    params = sampling.params(max_tokens)
    (result,) = engine.load(model).generate(prompt, params, on_text=None if json else _write)
    (output,) = result.outputs
    if json:
        print_json(
            {
                "text": output.text,
                "token_ids": output.token_ids,
                "prompt_token_ids": result.prompt_token_ids,
                "finish_reason": output.finish_reason,
            }
        )
    else:
        print()


def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply.")] = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
) -> None:
    """Chat through the model's template.

    Each line is a message. /clear forgets the conversation, Ctrl-C interrupts a reply, and /exit or Ctrl-D leaves.
    """
    params = sampling.params(max_tokens)
    llm = engine.load(model)
    llm.get_tokenizer().get_chat_template()  # A model without one is refused before the user types anything.
    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    interactive = sys.stdin.isatty()
    for line in _lines(interactive=interactive):
        if line == "/exit":
            break
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            (result,) = llm.chat(messages, params, on_text=_write)
        except InvalidArgument as error:
            if not interactive:
                raise
            say(f"error: {error}" + ("; /clear starts afresh" if history != opening else ""))
            continue
        except KeyboardInterrupt:
            if not interactive:
                raise
        else:
            history = [*messages, {"role": "assistant", "content": result.outputs[0].text}]
        print(flush=True)


def _lines(*, interactive: bool) -> Iterator[str]:
    """The lines of standard input that are not blank."""
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and history.
        say("/clear forgets the conversation; /exit or Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            if line := input(">>> " if interactive else "").strip():
                yield line
