"""The arguments and options that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Argument, Option

from halfweight import LLM, InvalidArgument, SamplingParams, SyntheticModel, hub
from halfweight.engine.options import Help, ModelOptions
from halfweight.engine.options import Revision as Revision

Model = Annotated[str, Argument(metavar="MODEL", help="A checkpoint folder or a Hub id.")]
Out = Annotated[Path, Argument(metavar="OUT", help="The folder to create.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass(kw_only=True)
class EngineFlags(ModelOptions):
    def load(self, model: str) -> LLM:
        return LLM(model, **vars(self))


@dataclass
class SamplingFlags:
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0
    top_k: Annotated[int, Option(help="Sample among this many tokens; 0 is all.")] = 0
    top_p: Annotated[float, Option(help="Sample among the tokens that hold this much probability.")] = 1.0
    min_p: Annotated[float, Option(help="Drop tokens below this share of the likeliest one's probability.")] = 0.0
    repetition_penalty: Annotated[float, Option(help="Above 1, discourages the tokens seen so far.")] = 1.0
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End at this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end of text.")] = False

    def params(self, max_tokens: int | None) -> SamplingParams:
        return SamplingParams(max_tokens=max_tokens, **vars(self))


@dataclass
class SourceFlags:
    """A model or generated weights."""

    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A checkpoint folder or a Hub id. Or give --shape.")
    ] = None
    shape: Annotated[str | None, Option(help="Generate weights of this shape, such as llama-3.1-8b.")] = None
    sparsity: Annotated[float | None, Option(help="The share of zeros with --shape.  [default: 0.5]")] = None
    mask: Annotated[
        Literal["wanda", "independent", "2:4", "patchy", "tiny"] | None,
        Option(help="Where those zeros lie.  [default: wanda]"),
    ] = None
    revision: Revision = None

    def resolve(self) -> Path | SyntheticModel:
        given: dict[str, Any] = {
            name: value for name in ("sparsity", "mask") if (value := vars(self)[name]) is not None
        }
        if self.model is None and self.shape is not None:
            return SyntheticModel(self.shape, **given)
        if self.model is None or self.shape is not None:
            raise InvalidArgument("give either a MODEL or --shape, such as --shape llama-3.1-8b")
        if given:
            raise InvalidArgument(
                f"--{next(iter(given))} goes with --shape: to change a model's, use `halfweight prune`"
            )
        return hub.model_folder(self.model, self.revision)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expands each dataclass parameter of `command` into one command-line option for each of its fields.

    A field that two groups share is one option, whose value both get.
    """
    groups: dict[str, Any] = {}
    parameters: dict[str, inspect.Parameter] = {}
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters |= inspect.signature(groups[parameter.name]).parameters
        else:
            parameters[parameter.name] = parameter

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values[field] for field in inspect.signature(group).parameters})
        command(**{name: values[name] for name in inspect.signature(command).parameters})

    shown = [p.replace(kind=p.KEYWORD_ONLY, annotation=_for_typer(p.annotation)) for p in parameters.values()]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    flat.__dict__["__signature__"] = inspect.Signature(shown)
    return flat


def _for_typer(annotation: Any) -> Any:
    """Converts a `Help` annotation to typer's. The library has `Help` so that importing it does not import typer."""
    match get_args(annotation):
        case (kind, Help(text, metavar)):
            return Annotated[kind, Option(help=text, metavar=metavar)]
    return annotation
