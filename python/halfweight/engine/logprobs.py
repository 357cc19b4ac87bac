"""Log-probabilities, kept as arrays until they are read.

A large answer has millions. As objects they would take ten times the memory, and every full run of the garbage
collector would stop the event loop for as long as it takes to visit them.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from halfweight import _native
from halfweight.outputs import Logprob
from halfweight.tokenizer import Tokenizer


class LogprobTable:
    """The log-probabilities at each position of one prompt or completion. Positions are only ever appended."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._tokens, self._logprobs, self._ranks = array("i"), array("f"), array("i")
        self._starts = array("q", [0])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def append(self, position: _native.PositionLogprobs | None) -> float:
        """Returns the chosen token's log-probability. Pass None for a prompt's first position, which has none."""
        tokens, logprobs, ranks = zip(*position.entries(), strict=True) if position else ((), (), ())
        self._tokens.extend(tokens)
        self._logprobs.extend(logprobs)
        self._ranks.extend(ranks)
        self._starts.append(len(self._tokens))
        return logprobs[0] if logprobs else 0.0

    def position(self, index: int) -> dict[int, Logprob] | None:
        entries, tokenizer = slice(self._starts[index], self._starts[index + 1]), self._tokenizer
        columns = zip(self._tokens[entries], self._logprobs[entries], self._ranks[entries], strict=True)
        return {
            token: Logprob(logprob, rank, tokenizer.piece(token) if tokenizer else None)
            for token, logprob, rank in columns
        } or None

    def view(self, start: int = 0) -> "Logprobs":
        """The positions from `start` to the present end."""
        return Logprobs(self, range(start, len(self)))


class Logprobs(Sequence[Any]):
    """A read-only list of positions, each a dictionary from token id to `Logprob` that is built when it is read."""

    __slots__ = ("_positions", "_table")

    def __init__(self, table: LogprobTable, positions: range) -> None:
        self._table, self._positions = table, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._positions[index]
        return Logprobs(self._table, chosen) if isinstance(chosen, range) else self._table.position(chosen)

    def __iter__(self) -> Iterator[Any]:
        return map(self._table.position, self._positions)

    def __add__(self, other: Sequence[Any]) -> Sequence[Any]:
        if isinstance(other, Logprobs) and other._table is self._table:
            first, second = self._positions, other._positions
            if first.stop == second.start and first.step == second.step == 1:
                return Logprobs(self._table, range(first.start, second.stop))
        return [*self, *other]

    def __radd__(self, other: Sequence[Any]) -> list[Any]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Logprobs) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __copy__(self) -> "Logprobs":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy is a plain list."""
        return list, (), None, iter(self)
