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
_CHANGES = ("pruned", "quantized", "distilled")
# `pack` and `unpack` copy a card, so these hold for their output too.
_USE_WHEN_PRUNED = (
    "This is an ordinary checkpoint with zeros among its weights, so whatever loads its source loads it too. "
    "If its config names the format `sparse-bitmask`, it has since been packed, and `halfweight unpack` restores it."
)
_USE_WHEN_QUANTIZED = (
    "Unless it has since been unpacked, this checkpoint has the format of compressed-tensors. vLLM reads that, and so "
    "does transformers if the `compressed-tensors` package is installed. Both read quantized experts only for some "
    "families."
)
_USE_OF_A_HEAD = (
    "A head works only with the model that it was trained for, whose tokens it does not change. "
    "If vLLM has EAGLE-3 for that model's family, this serves both:",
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
            partial.write_text(self._text(quality, runs=_runs_in_engine(out)), encoding="utf-8")
            partial.replace(path)
        except OSError as error:
            raise Error(f"the model is whole, but its card {path} cannot be written: {error.strerror}") from error
        finally:
            partial.unlink(missing_ok=True)

    def _text(self, measured: Quality | None, *, runs: bool) -> str:
        from huggingface_hub import ModelCardData

        origin, inherited = hub.origin(self.source), hub.card_metadata(self.source)
        base, revision, earlier = _lineage(origin, inherited)
        changes = [change for change in _CHANGES if change in (*earlier, *self.changes)]
        metadata = ModelCardData(
            base_model=base,
            base_model_revision=revision,
            license=origin.license,
            library_name="transformers",
            pipeline_tag="text-generation",
            tags=[_TAG, *changes, *["eagle3"] * self.is_draft_head],
            **{name: inherited[name] for name in _INHERITED if _is_text(inherited.get(name))},
        )
        title = _escaped(base.rpartition("/")[2]) if base else "A language model"
        settings = [(name, _shown(value)) for name, value in self.settings.items() if value is not None]
        sections = [
            f"---\n{metadata.to_yaml()}\n---",
            f"# {title}, {'its draft head' if self.is_draft_head else _listed(changes)}",
            f"{_escaped(self.method)} It was made by `halfweight {self.command}`, version {_native.__version__}.",
            "## Source",
            _source_text(origin, base, revision, earlier),
            "## Settings",
            _table(("Setting", "Value"), settings),
        ]
        if self.is_draft_head:
            sections += ["## Use", *_USE_OF_A_HEAD]
        else:
            use = _USE_WHEN_QUANTIZED if "quantized" in self.changes else _USE_WHEN_PRUNED
            sections += ["## What it cost", *_cost_text(measured, earlier, runs=runs), "## Use", use]
            if runs:
                sections += ["To serve it with halfweight:", "```sh\nhalfweight serve THIS_MODEL\n```"]
            else:
                sections += ["halfweight's engine lacks this architecture, but `halfweight.torch` packs its layers."]
        return "\n\n".join(sections) + "\n"


def _runs_in_engine(folder: Path) -> bool:
    try:
        _native.check_config(folder)
    except Error:
        return False
    return True


def _lineage(origin: hub.Origin, metadata: Mapping[str, Any]) -> tuple[str | None, str | None, list[str]]:
    """The Hub model behind the source, its revision, and what halfweight had done to it to make the source.

    Only our own cards are believed, since other tools' cards may give a local path as `base_model`.
    """
    tags = metadata.get("tags")
    if not (isinstance(tags, list) and _TAG in tags):
        return origin.repository, origin.commit, []
    earlier = [change for change in _CHANGES if change in tags]
    if origin.repository:
        return origin.repository, origin.commit, earlier
    base, revision = (metadata.get(name) for name in ("base_model", "base_model_revision"))
    return base if isinstance(base, str) else None, revision if isinstance(revision, str) else None, earlier


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _source_text(origin: hub.Origin, base: str | None, revision: str | None, earlier: Sequence[str]) -> str:
    link = f"[{_escaped(base)}](https://huggingface.co/{quote(base)})" if base else ""
    link += f", at revision {_escaped(revision)}" if base and revision else ""
    if origin.repository:
        source = f"The source is {link}."
    else:
        source = f"The source is a local checkpoint{f' that was made from {link}' if base else ''}."
    if earlier:
        source += f" It was already {_listed(earlier)}."
    if origin.license:
        return f"{source} Its licence, {_escaped(origin.license)}, applies to this model too."
    return f"{source} Its licence applies to this model too, but was not found in its card."


def _cost_text(measured: Quality | None, earlier: Sequence[str], *, runs: bool) -> list[str]:
    if measured is None or (comparison := measured.comparison) is None:
        return ["The cost was not measured." + " `halfweight eval THIS_MODEL --against SOURCE` measures it." * runs]
    verdict = f"{quality.verdict_sentence(comparison)} {quality.size_sentence(comparison)}"
    if earlier:
        verdict = (
            f"**These figures are the cost of the last step alone**, since the source was already {_listed(earlier)}. "
            f"The model is further from the original than they show. {verdict}"
        )
    return [
        verdict,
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
