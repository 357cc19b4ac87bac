"""Prune, quantize, pack and run Hugging Face language models."""

from halfweight._native import SyntheticModel, __version__, cuda_available
from halfweight.engine.async_llm import AsyncLLM, AsyncStream
from halfweight.engine.llm import LLM, Stream
from halfweight.engine.prompts import TextPrompt, TokensPrompt
from halfweight.errors import EngineDeadError, Error, GenerationError, InvalidArgument, OutOfMemory
from halfweight.outputs import CompletionOutput, Delta, Logprob, RequestOutput
from halfweight.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncStream",
    "CompletionOutput",
    "Delta",
    "EngineDeadError",
    "Error",
    "GenerationError",
    "InvalidArgument",
    "Logprob",
    "OutOfMemory",
    "RequestOutput",
    "SamplingParams",
    "Stream",
    "StructuredOutputsParams",
    "SyntheticModel",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "cuda_available",
]
