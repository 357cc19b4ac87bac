"""An `AsyncLLM` whose engine writes what a test tells it to, one token a step."""

import asyncio
import itertools
import os
from types import SimpleNamespace

from halfweight import AsyncLLM, _native

FAULT = "the device failed: an illegal memory access"


class ScriptedEngine:
    """Stands in for `EngineLoop`, for requests of one prompt and one completion."""

    def __init__(self, *arguments):
        self._real = _native.EngineLoop(*arguments)
        self.info, self.metrics = self._real.info, self._real.metrics
        self.script = []
        """The tokens of each reply. An entry may be a function, which is called at that point and yields no token."""
        self.running = {}
        self._ids = itertools.count()
        self._outputs = []
        self._failure = None
        self._signal = os.eventfd(0, os.EFD_NONBLOCK)

    def add(self, _requests):
        request = next(self._ids)
        self.running[request] = iter(self.script)
        asyncio.get_running_loop().call_soon(self._step, request)
        return request

    def abort(self, request):
        self.running.pop(request, None)

    def allow(self, request, mask):
        pass

    def fail(self):
        self._failure = FAULT
        for request in list(self.running):
            self._emit(request, [], "error")

    def failure(self):
        return self._failure

    def fileno(self):
        return self._signal

    def take(self, _limit):
        if self._outputs:
            os.eventfd_read(self._signal)
        outputs, self._outputs = self._outputs, []
        return outputs

    def close(self):
        self._real.close()
        self.fail()

    def _step(self, request):
        if request not in self.running:
            return
        if self._outputs:  # Outputs are handed over one at a time, so that no two steps merge.
            pass
        elif (token := next(self.running[request], None)) is None:
            self._emit(request, self.info.eos_token_ids[:1], "stop")
        elif callable(token):
            token()
        else:
            self._emit(request, [token], "none")
        asyncio.get_running_loop().call_soon(self._step, request)

    def _emit(self, request, tokens, reason):
        if reason != "none":
            del self.running[request]
        position = SimpleNamespace(entries=lambda: [(tokens[0], float("-inf"), 1)])
        output = SimpleNamespace(
            request=request,
            tokens=tokens,
            logprobs=[position] * len(tokens),
            prompt_logprobs=[],
            cached_tokens=0,
            finish_reason=_native.FinishReason[reason],
            error=self._failure or "",
        )
        self._outputs.append(output)
        os.eventfd_write(self._signal, 1)


class ScriptedLLM(AsyncLLM):
    _engine_type = ScriptedEngine

    def __init__(self, model, **options):
        super().__init__(model, device="cpu", **options)
        self.engine = self._engine

    def will_write(self, text):
        self.engine.script = self.get_tokenizer().encode(text, add_special_tokens=False)
