"""Prune, pack and run Hugging Face language models."""

from halfweight._native import SyntheticModel, __version__, cuda_available
from halfweight.errors import Error, GenerationError, InvalidArgument
from halfweight.llm import LLM
from halfweight.outputs import CompletionOutput, Logprob, RequestOutput
from halfweight.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Error",
    "GenerationError",
    "InvalidArgument",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "SyntheticModel",
    "__version__",
    "cuda_available",
]
