"""The state of one call to `generate`, `stream` or `submit`: its prompts, results so far, and unread deltas."""

from collections import OrderedDict
from collections.abc import Callable

from halfweight import _native
from halfweight.engine.completion import Completion
from halfweight.engine.token_filter import TokenFilter
from halfweight.errors import Error, GenerationError, about_prompt
from halfweight.grammar.spec import GrammarSpec
from halfweight.grammar.supervisor import Compiled
from halfweight.outputs import Delta, RequestOutput

_Unread = OrderedDict[Completion, Delta]


class Submission:
    def __init__(self) -> None:
        self.requests: list[_native.Request] = []
        self.results: list[RequestOutput] = []
        self.grammars: list[GrammarSpec | None] = []
        """The grammar of each prompt, or None."""
        self.filters: dict[int, TokenFilter] = {}
        """The token filters of the prompts that have one, by the prompt's index."""
        self.first_masks: dict[GrammarSpec, bytes] = {}
        self.completions: list[Completion] = []
        self.first_id: list[int] = []
        """Empty until the engine has the requests, then its id for the first completion. The other ids follow it."""
        self.unfinished: set[Completion] = set()
        self.unread: _Unread = OrderedDict()
        """At most one delta for each completion. Later deltas are merged into it until it is read."""
        self.on_update: Callable[[], None] = lambda: None
        self.watcher: object = None
        """Keeps alive the weak reference through which an `LLM` learns that the reader has gone."""
        self._failure: str | None = None
        # Only a prompt's first completion computes its log-probabilities. The others' deltas wait here for those.
        self._early: dict[int, _Unread] = {}

    def include(
        self,
        result: RequestOutput,
        request: _native.Request,
        grammar: GrammarSpec | None,
        completions: list[Completion],
    ) -> None:
        if result.prompt_logprobs is not None:
            self._early[len(self.results)] = OrderedDict()
        self.results.append(result)
        self.requests.append(request)
        self.grammars.append(grammar)
        self.completions += completions
        self.unfinished.update(completions)

    def reorder(self, order: list[int]) -> None:
        """Makes the engine get the prompts with these indices in this order. The results keep theirs."""
        places = {index: place for place, index in enumerate(order)}
        self.requests = [self.requests[index] for index in order]
        self.completions.sort(key=lambda completion: places[completion.prompt_index])

    def distinct_grammars(self) -> list[GrammarSpec]:
        return [grammar for grammar in dict.fromkeys(self.grammars) if grammar]

    def set_first_masks(self, compiled: Compiled) -> None:
        """Raises the error of the first prompt whose grammar was refused."""
        for grammar, mask in compiled.items():
            if isinstance(mask, Error):
                raise type(mask)(about_prompt(self.grammars.index(grammar), len(self.results), mask))
            self.first_masks[grammar] = mask

    def numbered(self) -> list[tuple[int, Completion]]:
        """The completions with their ids in the engine; none before they have been added."""
        return list(enumerate(self.completions, self.first_id[0])) if self.first_id else []

    def emit(self, completion: Completion, delta: Delta) -> None:
        early = self._early.get(delta.prompt_index)
        unread = self.unread if early is None or delta.index == 0 else early
        if (earlier := unread.setdefault(completion, delta)) is not delta:
            earlier.absorb(delta)
        if early is not None and delta.index == 0:
            for held in early.values():
                held.prompt_logprobs = delta.prompt_logprobs
            self.unread.update(early)
            del self._early[delta.prompt_index]
        if delta.finish_reason is not None:
            if delta.error is not None and self._failure is None:
                self._failure = about_prompt(delta.prompt_index, len(self.results), delta.error)
            self.unfinished.discard(completion)
        self.on_update()

    def read(self) -> Delta:
        """Removes and returns the oldest unread delta."""
        return self.unread.popitem(last=False)[1]

    def checked_results(self) -> list[RequestOutput]:
        if self._failure is not None:
            raise GenerationError(self._failure, self.results)
        return self.results
