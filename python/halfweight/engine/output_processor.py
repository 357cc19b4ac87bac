"""Connects submissions to an engine. `LLM` and `AsyncLLM` share it, and differ only in how they step and wait.

Ctrl-C can interrupt the main thread between any two calls. So `cancel` and `fail_all` work from any state that `start`
and `deliver` pass through, and can be called again if they are interrupted themselves.
"""

import itertools
from collections.abc import Iterable, Iterator

from halfweight import _native
from halfweight.engine.completion import Completion
from halfweight.engine.submission import Submission
from halfweight.errors import Error
from halfweight.grammar.pool import GrammarPool
from halfweight.grammar.supervisor import MaskRequest, Masks


class OutputProcessor:
    """Hands an engine's outputs to the submissions that they belong to, and their masks to the engine."""

    def __init__(self, engine: _native.Engine | _native.EngineLoop, grammars: GrammarPool) -> None:
        self._engine = engine
        self._grammars = grammars
        self._by_request: dict[int, tuple[Submission, Completion]] = {}

    def start(self, submission: Submission) -> None:
        """Adds the requests to the engine. A constrained one does not run until it is given its first mask."""
        # Python raises KeyboardInterrupt as a call returns, before its result is assigned. Here C code stores it.
        submission.first_id.extend(map(self._engine.add, [submission.requests]))
        submission.requests = []
        self._by_request.update((request, (submission, completion)) for request, completion in submission.numbered())

    @staticmethod
    def first_masks(submission: Submission) -> Iterator[tuple[int, bytes]]:
        for request, completion in submission.numbered() if submission.first_masks or submission.filters else ():
            if grammar := submission.grammars[completion.prompt_index]:
                yield request, submission.first_masks[grammar]
            elif token_filter := submission.filters.get(completion.prompt_index):
                yield request, token_filter.mask_after(())

    def allow(self, masks: Iterable[tuple[int, bytes | Error]]) -> Masks:
        """Gives the engine the masks, and returns the errors, to be passed to `fail`. Thread-safe with `EngineLoop`."""
        answers = list(masks)
        errors: Masks = [(request, mask) for request, mask in answers if isinstance(mask, Error)]
        valid = [(request, mask) for request, mask in answers if not isinstance(mask, Error)]
        # C code makes the calls, so that no other thread runs between them. The engine would not wait for the last few.
        calls = itertools.starmap(self._engine.allow, valid)
        made: list[None] = []
        while len(made) < len(valid):
            try:
                made.extend(calls)
            except Error as error:
                errors.append((valid[len(made)][0], error))
                made.append(None)
        return errors

    def deliver(self, outputs: Iterable[_native.Output]) -> list[MaskRequest]:
        """Turns the outputs into deltas. Returns the masks that it has asked the grammar workers for."""
        needed = []
        for output in outputs:
            request = output.request
            if (entry := self._by_request.get(request)) is None:
                continue
            submission, completion = entry
            try:
                delta = completion.update(output)
            except Exception as error:  # One request's failure must not lose the outputs of the others.
                self.fail([(request, error)])
                continue
            if delta is None:
                continue
            submission.emit(completion, delta)
            if delta.finish_reason is not None:
                self._end(request)
            elif grammar := submission.grammars[delta.prompt_index]:
                tokens = completion.output.token_ids
                needed.append(MaskRequest(request, grammar, tokens[-1], is_first=len(tokens) == 1))
            elif token_filter := submission.filters.get(delta.prompt_index):
                self.fail(self.allow([(request, token_filter.mask_after(completion.output.token_ids))]))
        if needed:
            self._grammars.advance(needed)
        return needed

    def cancel(self, submission: Submission) -> None:
        requests = [request for request, completion in submission.numbered() if completion in submission.unfinished]
        if submission.first_masks:
            self._grammars.release(requests)
        for request in requests:
            self._engine.abort(request)
            self._by_request.pop(request, None)
        for completion in submission.unfinished:
            completion.output.finish_reason = "abort"
        submission.unfinished.clear()
        submission.on_update()

    def fail(self, causes: Iterable[tuple[int, object]]) -> None:
        for request, cause in causes:
            if entry := self._by_request.get(request):
                submission, completion = entry
                if completion in submission.unfinished:
                    submission.emit(completion, completion.fail(cause))
                self._end(request)

    def fail_all(self, cause: object) -> None:
        self.fail([(request, cause) for request in self._by_request])

    def _end(self, request: int) -> None:
        self._engine.abort(request)  # The engine does not know of stop strings or grammars.
        if self._by_request[request][0].first_masks:
            self._grammars.release([request])
        del self._by_request[request]
