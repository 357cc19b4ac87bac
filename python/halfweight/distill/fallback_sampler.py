"""Writes text through transformers, for a model that the engine cannot run. It is many times slower."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from halfweight.distill import loading
from halfweight.distill.anatomy import text_config
from halfweight.distill.ranks import Ranks
from halfweight.errors import Error
from halfweight.tokenizer import Tokenizer
from halfweight.writing.sampler import Request

# A call of `generate` adds this many tokens at most. Then finished requests make room for new ones.
_TOKENS_A_CALL = 96


class _EachRequestsRules(LogitsProcessor):
    """Applies each request's own temperature and minimum length, which transformers has only for a whole batch."""

    def __init__(self, temperatures: torch.Tensor, ends_from: torch.Tensor, ends: list[int], token_count: int) -> None:
        self._temperatures, self._ends_from, self._ends, self._token_count = temperatures, ends_from, ends, token_count

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        scores = scores / self._temperatures[:, None]
        scores[:, self._token_count :] = -torch.inf
        too_short = (input_ids.shape[1] < self._ends_from)[:, None]
        scores[:, self._ends] = scores[:, self._ends].masked_fill(too_short, -torch.inf)
        return scores


class TransformersSampler:
    def __init__(self, folder: Path, tokenizer: Tokenizer, ranks: Ranks, *, width: int, context: int) -> None:
        self._model: Any = torch.nn.Module.to(loading.load(folder, ranks.dtype), ranks.device)
        for name, weight in self._model.named_parameters():
            if not weight.isfinite().all():
                raise Error(f"tensor {name} holds a NaN or an infinity; use a checkpoint with finite weights")
        self._device, self._token_count = ranks.device, tokenizer.token_count
        declared = self._model.generation_config.eos_token_id or text_config(self._model).eos_token_id
        ends = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        self.width, self.context = width, context
        self.end_token_ids = frozenset(token for token in ends if token is not None and token < self._token_count)
        # The checkpoint's own defaults, such as a repetition penalty, would bend its distribution.
        self._model.generation_config = GenerationConfig(
            do_sample=True, top_k=0, eos_token_id=sorted(self.end_token_ids) or None, pad_token_id=0
        )
        self._ids = itertools.count()
        self._running: dict[int, tuple[Request, list[int]]] = {}

    def submit(self, requests: Sequence[Request]) -> Sequence[int]:
        added = {next(self._ids): (request, list[int]()) for request in requests}
        self._running |= added
        return list(added)

    def advance(self) -> Iterator[tuple[int, list[int]]]:
        running = list(self._running.items())
        texts = [request.prompt + written for _, (request, written) in running]
        longest = max(map(len, texts))
        room = min(_TOKENS_A_CALL, self.context - longest)
        padded = torch.tensor([[0] * (longest - len(text)) + text for text in texts], device=self._device)
        visible = torch.tensor([[0] * (longest - len(text)) + [1] * len(text) for text in texts], device=self._device)
        rules = _EachRequestsRules(
            torch.tensor([request.temperature for _, (request, _) in running], device=self._device),
            torch.tensor([longest + r.min_tokens - len(w) for _, (r, w) in running], device=self._device),
            sorted(self.end_token_ids),
            self._token_count,
        )
        torch.manual_seed(sum(request.seed + len(written) for _, (request, written) in running) % 2**63)
        output = self._model.generate(
            padded, attention_mask=visible, max_new_tokens=room, logits_processor=LogitsProcessorList([rules])
        )
        for (request_id, (request, written)), tokens in zip(running, output[:, longest:].tolist(), strict=True):
            for token in tokens:
                written.append(token)
                if token in self.end_token_ids or len(written) == request.max_tokens:
                    del self._running[request_id]
                    yield request_id, written
                    break
