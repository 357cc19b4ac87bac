"""The README.md of a model that halfweight made: a Hub model card with its source, method, settings and cost.

A card is meant to be published. So it names no local file or folder, and quotes no error, which might name one.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from halfweight import _native, hub, quality
from halfweight.errors import Error
from halfweight.quality import Quality

_NAME = "README.md"
_TAG = "halfweight"
_USE_WHEN_PRUNED = (
    "This is an ordinary checkpoint with zeros among its weights, so whatever loads its source loads it too. "
    "halfweight keeps the zeros out of memory:"
)
_USE_WHEN_QUANTIZED = (
    "This checkpoint has the format of compressed-tensors. vLLM reads that, and so does transformers if the "
    "`compressed-tensors` package is installed. To serve it with halfweight:"
)
_USE_OF_A_HEAD = (
    "A head works only with the model that it was trained for, whose tokens it does not change. To serve both in vLLM:",
    """```sh\nvllm serve SOURCE --speculative-config '{"method": "eagle3", "model": "THIS_HEAD", """
    """"num_speculative_tokens": 5}'\n```""",
)
# The fields of the source's card that are copied to the new one.
_INHERITED = ("license_name", "license_link", "language")


@dataclass(frozen=True)
class Card:
    source: Path
    """The folder that `hub.model_folder` gave."""
    command: Literal["prune", "quantize", "distill"]
    method: str
    """A sentence or two on what was done, as plain text."""
    settings: Mapping[str, object]
    """Settings that are None are left out, and a path is shown only as "a local file"."""
    changes: Sequence[str] = ("pruned",)
    """Which of "pruned", "quantized" and "distilled" the model is, for its title and tags."""
    is_draft_head: bool = False

    def write(self, out: Path, quality: Quality | None = None) -> None:
        """Writes the card whole, in place of any earlier one. Without figures, it says that there are none."""
        path, partial = out / _NAME, out / f"{_NAME}.partial"
        try:
            partial.write_text(self._text(quality), encoding="utf-8")
            partial.replace(path)
        except OSError as error:
            raise Error(f"the model is whole, but its card {path} cannot be written: {error.strerror}") from error
        finally:
            partial.unlink(missing_ok=True)

    def _text(self, measured: Quality | None) -> str:
        from huggingface_hub import ModelCardData

        origin, inherited = hub.origin(self.source), hub.card_metadata(self.source)
        base = origin.repository or _base_of_our_own(inherited)
        metadata = ModelCardData(
            base_model=base,
            license=origin.license,
            library_name="transformers",
            pipeline_tag="text-generation",
            tags=[_TAG, *self.changes, *["eagle3"] * self.is_draft_head],
            **{name: inherited[name] for name in _INHERITED if _is_text(inherited.get(name))},
        )
        title = _escaped(base.rpartition("/")[2]) if base else "A language model"
        changes = " and ".join(filter(None, (", ".join(self.changes[:-1]), self.changes[-1])))
        settings = [(name, _shown(value)) for name, value in self.settings.items() if value is not None]
        sections = [
            f"---\n{metadata.to_yaml()}\n---",
            f"# {title}, {'its draft head' if self.is_draft_head else changes}",
            f"{_escaped(self.method)} It was made by `halfweight {self.command}`, version {_native.__version__}.",
            "## Source",
            _source_text(origin, base),
            "## Settings",
            _table(("Setting", "Value"), settings),
        ]
        if self.is_draft_head:
            sections += ["## Use", *_USE_OF_A_HEAD]
        else:
            use = _USE_WHEN_QUANTIZED if "quantized" in self.changes else _USE_WHEN_PRUNED
            sections += ["## What it cost", *_cost_text(measured)]
            sections += ["## Use", use, "```sh\nhalfweight serve THIS_MODEL\n```"]
        return "\n\n".join(sections) + "\n"


def _base_of_our_own(metadata: Mapping[str, Any]) -> str | None:
    """The Hub model behind a folder that halfweight wrote. Other tools' cards may give a local path as `base_model`."""
    tags, base = metadata.get("tags"), metadata.get("base_model")
    return base if isinstance(tags, list) and _TAG in tags and isinstance(base, str) else None


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _source_text(origin: hub.Origin, base: str | None) -> str:
    link = f"[{_escaped(base)}](https://huggingface.co/{quote(base)})" if base else ""
    if origin.repository:
        source = f"The source is {link}, at revision {_escaped(str(origin.commit))}."
    else:
        source = f"The source is a local checkpoint{f' that was made from {link}' if base else ''}."
    if origin.license:
        return f"{source} Its licence, {_escaped(origin.license)}, applies to this model too."
    return f"{source} Its licence applies to this model too, but was not found in its card."


def _cost_text(measured: Quality | None) -> list[str]:
    if measured is None or (comparison := measured.comparison) is None:
        return ["The cost was not measured. `halfweight eval THIS_MODEL --against SOURCE` measures it."]
    return [
        f"{quality.verdict_sentence(comparison)} {quality.size_sentence(comparison)}",
        _table(quality.COLUMNS, quality.rows(comparison)),
        "The source wrote this text, from prompts that took no part in making the model, and only what it wrote is "
        "scored. KL is the mean Kullback-Leibler divergence from the source's predictions to this model's, in nats, "
        "and 0 means that they are the same. Top-1 agreement is the share of tokens at which both find the same one "
        "likeliest. These figures are no benchmark: judge the model on your own task.",
    ]


def _shown(value: object) -> str:
    if isinstance(value, os.PathLike):
        return "a local file"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(_escaped, header), ["---"] * len(header), *(map(_escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    """Escapes the text, so that Markdown shows it literally and on one line."""
    visible = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"[\\`*_\[\]<>|&#~$!]", r"\\\g<0>", visible)
