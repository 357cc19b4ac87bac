"""What the program and its grammar processes say to each other: pickled values, each after its length."""

import pickle
import struct
from typing import Any, BinaryIO, NamedTuple

LENGTH = struct.Struct("<Q")


class Compile(NamedTuple):
    """A worker's first request. The reply's value is the first mask, or the text of a refusal."""

    spec: bytes
    is_slow: bool
    """True on a second attempt, after `quick_seconds` ran out. The worker then gets the full time, at low priority."""


class Advance(NamedTuple):
    """The reply's value has, for each token, the mask that follows it or the text of an error."""

    tokens: list[tuple[int, int]]
    """The number of a completion and its newest token. A new number starts at the beginning of the grammar."""
    ended: list[int]
    """The completions to forget."""


class Reply(NamedTuple):
    value: Any
    private_bytes: int
    """The memory that the worker does not share with the spawner."""
    seconds: float
    """The processor time that the masks took."""


class Died(NamedTuple):
    """The spawner sends this in place of a reply when the worker has died."""

    status: int
    """Its exit status, or the negated number of the signal."""


def encode(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def read(stream: BinaryIO) -> Any:
    """Raises `EOFError` when the other side has gone."""
    if len(header := stream.read(LENGTH.size)) < LENGTH.size:
        raise EOFError
    return pickle.loads(stream.read(*LENGTH.unpack(header)))
