"""The one table of options, which `LLM` takes as keywords and the commands as flags, and vLLM's spellings of them."""

import dataclasses
import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from halfweight import _native, hub
from halfweight.base.files import read_text
from halfweight.base.native_options import fill
from halfweight.errors import InvalidArgument

_JINJA_TAG = re.compile(r"\{[{%]")


class Help(NamedTuple):
    """An option's text in `--help`."""

    text: str
    metavar: str | None = None


Revision = Annotated[str | None, Help("A branch, tag or commit of a Hub model.", "REV")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Help("auto: the GPU if there is one.")]
OtherTokenizer = Annotated[str | None, Help("A folder or Hub id with another tokenizer.", "PATH")]


@dataclass(kw_only=True)
class ModelOptions:
    """How a model is loaded. Every command that runs one has these."""

    revision: Revision = None
    device: Device = "auto"
    format: Annotated[Literal["auto", "bitmap", "three-layer", "dense"], Help("auto: chosen for each matrix.")] = "auto"
    values: Annotated[
        Literal["exact", "int8", "int4", "fp8"],
        Help("exact: the checkpoint's. The others round its weights: smaller and faster, but lossy."),
    ] = "exact"
    dtype: Annotated[Literal["auto", "bfloat16", "float16"], Help("auto: the checkpoint's.")] = "auto"
    activations: Annotated[
        Literal["auto", "exact", "fp8"],
        Help("fp8: faster on prompts and large batches, but lossy. auto: exact, unless the checkpoint declares fp8."),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], Help("auto: the model's type. fp8: holds twice the tokens, but lossy.")
    ] = "auto"
    tokenizer: OtherTokenizer = None
    max_model_len: Annotated[int | None, Help("The longest prompt plus output, in tokens.")] = None
    kv_cache_tokens: Annotated[int | None, Help("The size of the KV cache, in tokens.")] = None
    gpu_memory_utilization: Annotated[
        float, Help("The KV cache's share of the GPU memory that is free after the weights.")
    ] = _native.EngineOptions().gpu_memory_utilization
    num_speculative_tokens: Annotated[
        int, Help("Guess up to this many tokens a step from repeats in the text. At most 7; 0 is off.")
    ] = 0

    def native(self) -> _native.EngineOptions:
        """The options that the C++ engine takes, in its own struct."""
        native = _native.EngineOptions()
        return fill(native, **{name: value for name, value in vars(self).items() if hasattr(native, name)})


@dataclass(kw_only=True)
class BatchingOptions:
    """How requests share the steps and the KV cache."""

    max_num_seqs: Annotated[int | None, Help("The most completions that run at once.")] = None
    max_num_batched_tokens: Annotated[int | None, Help("The most tokens in one step.")] = None
    max_mixed_tokens: Annotated[int | None, Help("The most prompt tokens in a step that also decodes.")] = None
    enable_prefix_caching: Annotated[bool, Help("Reuse the KV cache of prompts that begin alike.")] = True


@dataclass(kw_only=True)
class ReplyOptions:
    """How conversations become prompts, and how replies are sampled and read."""

    chat_template: Annotated[
        str | None, Help("A template in place of the model's: its file, or its text.", "TEMPLATE")
    ] = None
    tool_call_parser: Annotated[str, Help("How the model writes tool calls. auto: as its template does.", "NAME")] = (
        "auto"
    )
    reasoning_parser: Annotated[str, Help("How the model marks its thoughts. auto: as its template does.", "NAME")] = (
        "auto"
    )
    generation_config: Annotated[
        Literal["auto", "vllm"], Help("The defaults for sampling. auto: the checkpoint's; vllm: neutral ones.")
    ] = "auto"
    seed: Annotated[int | None, Help("Draws the seeds of the requests that have none.")] = None


@dataclass(kw_only=True)
class Options(ModelOptions, BatchingOptions, ReplyOptions):
    """The keywords of `LLM` and `AsyncLLM`."""

    tokenizer_revision: str | None = None
    """A branch, tag or commit of the tokenizer's repository, or of the model's if no tokenizer is named."""

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """Translates vLLM's spellings, and checks what can be checked without the model. None is the default."""
        names = [field.name for field in dataclasses.fields(cls)]
        own: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if keyword not in (*names, *VLLM_NAMES, "served_model_name"):
                close = difflib.get_close_matches(keyword, names, n=1, cutoff=0.8)
                remedy = f"did you mean {close[0]}?" if close else f"leave it out; the options are {', '.join(names)}"
                raise InvalidArgument(f"halfweight has no option {keyword}: {remedy}")
            if value is not None and keyword != "served_model_name":
                own |= from_vllm(keyword, value, spelled=keyword)
        check_one_rounding(keywords.get("quantization"), keywords.get("values"))
        options = cls(**(implied_by(keywords.get("quantization")) | own))
        options.native()
        if options.generation_config not in ("auto", "vllm"):
            raise InvalidArgument(f"generation_config is {options.generation_config!r}: choose one of auto, vllm")
        if not isinstance(options.seed, int | None):
            raise InvalidArgument(f"seed is {options.seed!r}: give an integer")
        if (options.tool_call_parser, options.reasoning_parser) != ("auto", "auto"):
            from halfweight.chat import check_parsers  # It imports Jinja, which only chats need.

            check_parsers(options.tool_call_parser, options.reasoning_parser)
        if options.chat_template is not None:
            options.chat_template = _template_text(options.chat_template)
        return options

    def native(self) -> _native.EngineOptions:
        """Unless `max_num_seqs` is given, the engine chooses it to suit the device."""
        return fill(super().native(), max_num_seqs=0 if self.max_num_seqs is None else None)

    def tokenizer_of(self, model: object) -> hub.Location | None:
        """Where to load the tokenizer from, or None if it is the one in the model's own folder."""
        if self.tokenizer not in (None, model):
            return self.tokenizer
        return model if isinstance(model, str) and self.tokenizer_revision not in (None, self.revision) else None


def _template_text(template: object) -> str:
    """As in vLLM, the option is a template or the path of one. Text without any of Jinja's tags is a path."""
    if isinstance(template, str) and _JINJA_TAG.search(template):
        return template
    if not isinstance(template, str | Path):
        raise InvalidArgument(f"chat_template is {template!r:.60}: give a template's text, or its file")
    if not _JINJA_TAG.search(text := read_text(Path(template))):
        raise InvalidArgument(f"{template} has no {{{{ or {{%, so it is no chat template: give a Jinja file")
    return text


IGNORED_SWITCHES = (
    *("trust_remote_code", "enforce_eager", "enable_chunked_prefill", "async_scheduling", "disable_custom_all_reduce"),
    *("enable_auto_tool_choice", "enable_prompt_tokens_details"),
    *("disable_log_requests", "disable_log_stats", "disable_uvicorn_access_log"),
    *("enable_log_requests", "use_tqdm_on_load", "calculate_kv_scales"),
)
"""vLLM's switches that have no effect here."""

IGNORED_OPTIONS = (
    *("swap_space", "block_size", "max_logprobs", "max_seq_len_to_capture", "compilation_config"),
    *("distributed_executor_backend", "uvicorn_log_level", "max_log_len", "guided_decoding_backend"),
    *("max_lora_rank", "max_loras", "limit_mm_per_prompt"),
)
"""vLLM's options with a value that have no effect here."""

_ONE_GPU = ("1",), "a model runs on one GPU, and `serve --replicas` runs copies on more"
_FIXED = {
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), _ONE_GPU),
    **dict.fromkeys(("load_format", "tokenizer_mode"), (("auto",), "halfweight has no other")),
    **dict.fromkeys(("task", "runner"), (("auto", "generate"), "halfweight only generates")),
    "cpu_offload_gb": (("0", "0.0"), "all weights stay on the device"),
    "download_dir": (("None",), "the variable HF_HUB_CACHE says where downloads go"),
    "hf_token": (("None",), "the variable HF_TOKEN holds the token for the Hub"),
    "hf_overrides": (("{}",), "a checkpoint's config.json is read as it is"),
    "enable_lora": (("False",), "an adapter has to be merged into the weights first"),
    "skip_tokenizer_init": (("False",), "a checkpoint's tokenizer is always read"),
}
"""vLLM's options that are accepted only with certain values. Each has those values, as text, and the reason."""

_CHECKPOINT_METHODS = (
    *("awq", "awq_marlin", "auto_awq"),
    *("gptq", "gptq_marlin", "auto_gptq"),
    *("compressed-tensors", "fbgemm_fp8", "modelopt"),
)
"""The values of vLLM's `quantization` that only repeat what a checkpoint's config says."""

_COUNTS = ("max_model_len", "max_num_batched_tokens")
_UNITS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}

VLLM_NAMES = frozenset(
    {*IGNORED_SWITCHES, *IGNORED_OPTIONS, *_FIXED, *_COUNTS}
    | {"dtype", "kv_cache_dtype", "speculative_config", "quantization"}
)
"""The options for which `from_vllm` has something to do."""


def from_vllm(name: str, value: Any, *, spelled: str) -> dict[str, Any]:
    """Translates one of vLLM's options into ours. `spelled` is its name as the user wrote it, for error messages."""
    if name in _FIXED:
        allowed, reason = _FIXED[name]
        if str(value) not in allowed:
            shown = "given" if name == "hf_token" else value
            raise InvalidArgument(f"{spelled} is {shown}, but {reason}: leave it out")
        return {}
    if name in (*IGNORED_SWITCHES, *IGNORED_OPTIONS) or (name == "max_model_len" and str(value) in ("auto", "-1")):
        return {}
    if name == "speculative_config":
        return {"num_speculative_tokens": _speculative_tokens(value, spelled)}
    if name == "quantization":
        return _values(str(value), spelled)
    if name == "dtype":
        value = "float16" if value == "half" else str(value).removeprefix("torch.")
    elif name == "kv_cache_dtype" and value == "fp8_e4m3":
        value = "fp8"
    elif name in _COUNTS and (count := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", str(value))):
        value = round(float(count[1]) * _UNITS[count[2]])
    return {name: value}


def implied_by(quantization: object) -> dict[str, Any]:
    """The defaults that vLLM's `quantization` changes. Its fp8 rounds the activations as well as the weights."""
    return {"activations": "fp8"} if str(quantization).lower() == "fp8" else {}


def check_one_rounding(quantization: object, values: object) -> None:
    """Refuses vLLM's `quantization` beside a `values` that contradicts it. None stands for an option not given."""
    if str(quantization).lower() == "fp8" and values not in (None, "fp8"):
        raise InvalidArgument(f"quantization is fp8, but values is {values}: leave one of them out")


def _values(method: str, spelled: str) -> dict[str, str]:
    if method.lower() == "fp8":
        return {"values": "fp8"}
    if method.lower() not in ("none", *_CHECKPOINT_METHODS):
        raise InvalidArgument(
            f"{spelled} is {method:.100}, which halfweight does not have: choose one of fp8, "
            f"{', '.join(_CHECKPOINT_METHODS)}, or round the weights with the option values"
        )
    return {}


def _speculative_tokens(config: Any, spelled: str) -> Any:
    try:
        fields = config if isinstance(config, Mapping) else json.loads(config)
        if fields["method"] == "ngram":
            return fields["num_speculative_tokens"]
    except (KeyError, TypeError, ValueError):
        pass
    raise InvalidArgument(
        f'{spelled} is {config!r:.100}, but drafts come only from repeats: give {{"method": "ngram", '
        f'"num_speculative_tokens": N}}'
    )
