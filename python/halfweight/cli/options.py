"""The arguments and options that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from halfweight import LLM, InvalidArgument, SamplingParams, SyntheticModel, _native, hub
from halfweight.convert import fill

Model = Annotated[str, Argument(metavar="MODEL", help="A checkpoint folder or a Hub id.")]
Out = Annotated[Path, Argument(metavar="OUT", help="The folder to create.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass
class EngineFlags:
    device: Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto: the GPU if there is one.")] = "auto"
    format: Annotated[
        Literal["auto", "bitmap", "three-layer", "dense"], Option(help="auto: chosen for each matrix.")
    ] = "auto"
    values: Annotated[Literal["exact", "int8"], Option(help="int8: smaller and faster weights, but lossy.")] = "exact"
    dtype: Annotated[Literal["auto", "bfloat16", "float16"], Option(help="auto: the checkpoint's.")] = "auto"
    tokenizer: Annotated[str | None, Option(metavar="PATH", help="A folder or Hub id with another tokenizer.")] = None
    max_model_len: Annotated[int | None, Option(help="The longest prompt plus output, in tokens.")] = None
    kv_cache_tokens: Annotated[int | None, Option(help="The size of the KV cache, in tokens.")] = None
    gpu_memory_utilization: Annotated[
        float, Option(help="The KV cache's share of the GPU memory that is free after the weights.")
    ] = _native.EngineOptions().gpu_memory_utilization
    num_speculative_tokens: Annotated[
        int, Option(help="Guess up to this many tokens a step from repeats in the text. At most 7; 0 is off.")
    ] = 0

    def load(self, model: str) -> LLM:
        return LLM(model, **vars(self))

    def native(self) -> _native.EngineOptions:
        return fill(_native.EngineOptions(), **(vars(self) | {"tokenizer": None}))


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
        return hub.model_folder(self.model)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each parameter of `command` that is a dataclass as that class's fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in inspect.signature(group).parameters})
        command(**values)

    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    flat.__dict__["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    return flat
