"""Finds the blocks of any causal model of transformers, and the matrices in them that are trained."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from halfweight.errors import Error

# A router of experts is tiny, and an error in it sends a token to the wrong expert.
_ROUTER = re.compile(r"router|(^|[._])gate\.weight$")


@dataclass(frozen=True)
class Matrix:
    """A weight that is pruned or quantized. With three dimensions, it is a stack of one matrix for each expert."""

    module: nn.Module
    attribute: str
    transposed: bool
    """Whether it is stored as inputs x outputs, as GPT-2's are, and not as outputs x inputs."""

    @property
    def weight(self) -> nn.Parameter:
        """Looked up each time, since sharding a module replaces its parameters."""
        return self.module.get_parameter(self.attribute)

    @property
    def output_dimension(self) -> int:
        return self.weight.ndim - (1 if self.transposed else 2)


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The transformer blocks, found as the `ModuleList` that holds the most weights."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise Error(f"{type(model).__name__} has no list of blocks: distill takes transformer language models")
    return max(lists, key=weight_count)


def matrices_of(model: nn.Module) -> list[Matrix]:
    found: dict[int, Matrix] = {}  # Keyed by `id`, since some models share a matrix among blocks.
    for path, module in blocks_of(model).named_modules():
        for attribute, weight in module.named_parameters(recurse=False):
            is_linear = isinstance(module, nn.Linear | Conv1D) and weight.ndim == 2
            is_experts = weight.ndim == 3 and "expert" in path
            if (is_linear or is_experts) and not _ROUTER.search(f"{path}.{attribute}"):
                transposed = _are_transposed(module, model) if is_experts else isinstance(module, Conv1D)
                found.setdefault(id(weight), Matrix(module, attribute, transposed))
    if not found:
        raise Error(f"the blocks of {type(model).__name__} have no linear layers: there is nothing to train")
    return list(found.values())


def _are_transposed(experts: nn.Module, model: nn.Module) -> bool:
    """Whether experts are stored as inputs x outputs. If the module does not say, the shape of `gate_up_proj` does."""
    gate_up = getattr(experts, "gate_up_proj", None)
    by_shape = gate_up is not None and gate_up.shape[1] == embedding_shape(model)[1] != gate_up.shape[2]
    return getattr(experts, "is_transposed", by_shape)


def embedding_shape(model: Any) -> tuple[int, int]:
    """The size of the vocabulary, and the hidden size."""
    tokens, channels = model.get_input_embeddings().weight.shape
    return tokens, channels


def weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def text_config(model: nn.Module) -> Any:
    """The config of the language model, also inside a model that sees images."""
    config: Any = model.config
    return config.get_text_config()
