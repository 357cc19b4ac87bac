"""The folder beside the output that holds a run's text and its last checkpoint, so that the run can be resumed."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from halfweight.base.files import read_json_object
from halfweight.distill.settings import Settings
from halfweight.errors import Error, InvalidArgument


@dataclass
class State:
    """How far a run has come."""

    window: int = 0
    """The tokens in each row of the text."""
    writing_began: float | None = None
    """When the model began to write its text, in seconds since the run started."""
    text_is_whole: bool = False
    progress: float = 0.0
    """The share of the training that is done."""
    steps: int = 0
    tokens: int = 0
    training_seconds: float = 0.0
    usual_loss: float | None = None
    back_offs: int = 0
    """How often training diverged, and went back to its last checkpoint with a lower rate."""
    checkpoint: str | None = None
    """The name of the folder with the weights after `steps`."""


class Workspace:
    """All processes of a run read the folder, and write their own text to it. Only the first writes anything else."""

    def __init__(self, settings: Settings, started: float) -> None:
        """`started` is when the command started, by `time.monotonic`."""
        self._identity, self._quantizes = settings.identity(), settings.quantizes
        self._out = Path(os.path.normpath(settings.out.absolute()))
        self._started = started
        self.folder = self._out.with_name(self._out.name + ".distilling")
        self._record, self._new_record = self.folder / "run.json", self.folder / "run.json.new"
        self.plain_source = self.folder / "source"
        """Where a packed or quantized source is unpacked, so that transformers can run it."""
        self.state = State()
        self.resumed = False

    @property
    def seconds(self) -> float:
        """The time that the run has taken, with that of the attempts before this one."""
        return time.monotonic() - self._started

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the folder if need be, and keeps other runs out. It is removed again if nothing was saved in it."""
        if os.path.lexists(self._out):
            raise InvalidArgument(f"the output {self._out} already exists, and is never overwritten: name a new folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"another run is writing {self._out}: wait for it, or name another folder") from None
            if not self._record.exists() and any(path != self._new_record for path in self.folder.iterdir()):
                raise Error(f"{self.folder} is in the way, and was not made by distill: move it, or name another OUT")
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    self.folder.rmdir()
        finally:
            os.close(descriptor)

    def load(self) -> None:
        """Loads the saved state, if there is one, and refuses it if its settings differ."""
        if not (record := read_json_object(self._record)):
            return
        for name, value in self._identity.items():
            if (saved := record["settings"].get(name)) != value:
                raise InvalidArgument(
                    f"{self.folder} holds an unfinished run whose {name} was {saved}, not {value}: "
                    "repeat that run's command to resume it, or delete the folder to start afresh"
                )
        self.state, self.resumed = State(**record["state"]), True
        self._started -= record["seconds"]

    def save(self) -> None:
        """Replaces the saved state in one step, and then removes the checkpoints that it no longer names."""
        record = {"settings": self._identity, "seconds": self.seconds, "state": dataclasses.asdict(self.state)}
        self._new_record.write_text(json.dumps(record, indent=2))
        flush(self._new_record)
        self._new_record.replace(self._record)
        for folder in self.folder.glob("checkpoint-*"):
            if folder.name != self.state.checkpoint:
                shutil.rmtree(folder)

    @property
    def checkpoint(self) -> Path | None:
        return None if self.state.checkpoint is None else self.folder / self.state.checkpoint

    @property
    def result(self) -> Path:
        """The folder that becomes the output: the last checkpoint, or the quantized model that is made from it."""
        assert self.checkpoint is not None
        return self.folder / "quantized" if self._quantizes else self.checkpoint

    def publish(self) -> None:
        """Makes the result the output, and removes the rest."""
        try:
            self.result.rename(self._out)
        except OSError as error:
            raise Error(
                f"cannot name the output {self._out}: {error.strerror}; it is complete in {self.result}"
            ) from None
        shutil.rmtree(self.folder)


def flush(path: Path) -> None:
    """Waits until the file is on the disk, so that it outlasts a crash of the machine too."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
