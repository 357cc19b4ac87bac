"""The EAGLE-3 head, with the tensor names of the layout that its authors publish.

At a position, the head takes three of the source's hidden states and the token that the source chose next. It guesses
the token after that one. For each further draft, it takes its own last output and its own last guess.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from halfweight.distill.anatomy import blocks_of, embedding_shape, text_config
from halfweight.errors import InvalidArgument

UNROLLED_DRAFTS = 5
"""How many drafts in a row the head makes in training, so that it learns to take its own outputs."""
NORM_EPSILON = 1e-5
ROPE_THETA = 1e6
# The head scores only this many of the commonest tokens, since a whole vocabulary would cost more than its layer.
_LARGEST_VOCABULARY = 32_000
_MLP_RATIO, _MLP_MULTIPLE = 3.5, 256

Cache = list[tuple[Tensor, Tensor]]
"""The keys and values of each draft so far, as rows x KV heads x positions x channels."""


@dataclass(frozen=True)
class HeadShape:
    """The fields have the names that they have in a head's config.json."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    draft_vocab_size: int
    max_position_embeddings: int
    eagle_aux_hidden_state_layer_ids: tuple[int, int, int]
    """The layers of the source whose inputs the head takes."""

    @staticmethod
    def for_model(model: PreTrainedModel) -> "HeadShape":
        """The head has the source's KV heads, so that an engine can keep both in one kind of KV cache."""
        config, (vocab_size, hidden_size), layers = text_config(model), embedding_shape(model), len(blocks_of(model))
        if layers < 3:
            raise InvalidArgument(f"a draft head reads three layers, and this model has {layers}: it needs no drafts")
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        # A head's config is read as a Llama's, whose query heads must divide its hidden size.
        if not (fitting := [count for count in range(kv_heads, heads + 1, kv_heads) if hidden_size % count == 0]):
            raise InvalidArgument(
                f"this model can have no draft head: its {kv_heads} KV heads do not divide its {hidden_size} channels"
            )
        return HeadShape(
            hidden_size=hidden_size,
            intermediate_size=math.ceil(_MLP_RATIO * hidden_size / _MLP_MULTIPLE) * _MLP_MULTIPLE,
            num_attention_heads=fitting[-1],
            num_key_value_heads=kv_heads,
            head_dim=getattr(config, "head_dim", None) or hidden_size // heads,
            vocab_size=vocab_size,
            draft_vocab_size=min(vocab_size, _LARGEST_VOCABULARY),
            max_position_embeddings=config.max_position_embeddings,
            eagle_aux_hidden_state_layer_ids=(2, layers // 2, layers - 3) if layers >= 7 else (0, 1, layers - 1),
        )


def _rotated(heads: Tensor, first_position: int) -> Tensor:
    """Applies RoPE to rows x heads x positions x channels."""
    positions, channels = heads.shape[-2:]
    frequencies = ROPE_THETA ** -(torch.arange(0, channels, 2, device=heads.device) / channels)
    angles = (torch.arange(positions, device=heads.device) + first_position)[:, None] * frequencies
    first, second = heads.chunk(2, -1)
    turned = first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()
    return torch.cat(turned, -1).to(heads.dtype)


class _Attention(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self._head_dim, self._group = shape.head_dim, shape.num_attention_heads // shape.num_key_value_heads
        self.q_proj = nn.Linear(2 * shape.hidden_size, shape.num_attention_heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * shape.hidden_size, shape.num_key_value_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * shape.hidden_size, shape.num_key_value_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.num_attention_heads * shape.head_dim, shape.hidden_size, bias=False)

    def forward(self, inputs: Tensor, cache: Cache) -> Tensor:
        """Makes the next draft at every position at once, and adds its keys and values to the cache.

        A draft sees the first drafts of its own and all earlier positions, which an engine would have cached, and the
        later drafts of its own position alone.
        """
        queries, keys, values = (
            projection(inputs).unflatten(-1, (-1, self._head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        draft, positions = len(cache), torch.arange(inputs.shape[1], device=inputs.device)
        cache.append((_rotated(keys, draft), values))
        keys, values = (torch.cat(part, 2).repeat_interleave(self._group, 1) for part in zip(*cache, strict=True))
        seen = torch.cat([positions[:, None] >= positions, *[positions[:, None] == positions] * draft], 1)
        attended = functional.scaled_dot_product_attention(_rotated(queries, draft), keys, values, seen)
        output: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return output


class _Mlp(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(inputs)) * self.up_proj(inputs))
        return output


class _Layer(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, NORM_EPSILON)
        self.hidden_norm = nn.RMSNorm(shape.hidden_size, NORM_EPSILON)
        self.self_attn = _Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, NORM_EPSILON)
        self.mlp = _Mlp(shape)

    def forward(self, embeddings: Tensor, hidden: Tensor, cache: Cache) -> Tensor:
        inputs = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], -1)
        hidden = hidden + self.self_attn(inputs, cache)
        output: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output


class Head(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        self.fc = nn.Linear(3 * shape.hidden_size, shape.hidden_size, bias=False)
        self.midlayer = _Layer(shape)
        self.norm = nn.RMSNorm(shape.hidden_size, NORM_EPSILON)
        self.lm_head = nn.Linear(shape.hidden_size, shape.draft_vocab_size, bias=False)

    def matrices(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.ndim == 2]

    def drafts(self, states: Tensor, embeddings: Tensor, count: int) -> Iterator[Tensor]:
        """The logits of `count` drafts in a row at every position, supposing that each was the text's own token.

        `states` are the source's three hidden states side by side, and `embeddings` its embeddings of the text. Draft 0
        at position t guesses token t + 2, draft 1 token t + 3, and so on. Those that reach past the text mean nothing.
        """
        hidden, cache = self.fc(states).float(), Cache()
        for draft in range(count):
            hidden = self.midlayer(embeddings.roll(-1 - draft, 1).float(), hidden, cache)
            yield self.lm_head(self.norm(hidden))
