"""SentencePiece's `tokenizer.model`, as Llama 2 and Mistral have it, rebuilt on the tokenizers library."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from halfweight.base.files import reading
from halfweight.errors import Error, first_line
from halfweight.vocabulary.added_tokens import add_start_and_end, add_tokens, listed_tokens

# SentencePiece's spelling of a space.
_SPACE = "\u2581"


def read_pieces(
    folder: Path, config: Mapping[str, Any], *, as_llama: bool
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Returns the tokenizer, and the config with any missing `bos_token`, `eos_token` or `unk_token` filled in.

    With `as_llama`, the config says how spaces are treated. Otherwise the file's own settings do.
    """
    path, listed = folder / "tokenizer.model", listed_tokens(folder, config)
    model = _parse(path)
    names = [piece.piece for piece in model.pieces]
    known = set(names)
    for number, token in listed.items():  # A fine-tune may rename a spare piece, to use it as a role marker.
        if 0 <= number < len(names) and token.content not in known:
            names[number] = token.content

    def of_type(piece_type: int) -> dict[int, str]:
        return {number: names[number] for number, piece in enumerate(model.pieces) if piece.type == piece_type}

    types, trainer = model.SentencePiece, model.trainer_spec
    as_llama = as_llama and trainer.model_type == trainer.BPE
    unsplit = of_type(types.USER_DEFINED)
    own = {number: AddedToken(name, special=True) for number, name in of_type(types.CONTROL).items()}
    ends = {"unk_token": trainer.unk_id, "bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    config = {key: names[number] for key, number in ends.items() if 0 <= number < len(names)} | dict(config)
    try:
        backend = tokenizers.Tokenizer(_model(model, names))
        if as_llama:
            use_llama_spaces(backend, config)
            own |= {number: AddedToken(name, normalized=False) for number, name in unsplit.items()}
        else:
            _use_own_spaces(backend, model.normalizer_spec, list(unsplit.values()), legacy=config.get("legacy", True))
        add_tokens(backend, own | listed, config, only_known=False)
        add_start_and_end(backend, config)
    except Exception as error:  # The library has no exception type of its own.
        raise Error(f"{path} is not a valid tokenizer ({first_line(error)}): download it again") from None
    return backend, config


def use_llama_spaces(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """A text starts with a space unless it has one. With `legacy`, so does what follows each special token."""
    has_prefix = bool(config.get("add_prefix_space", True))
    scheme = ("always" if config.get("legacy") else "first") if has_prefix else "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = _decoder(has_prefix=has_prefix)


def _parse(path: Path) -> Any:
    try:
        schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
        protobuf = importlib.import_module("google.protobuf.message")
    except ImportError:
        raise Error(f"reading {path} takes two more packages: pip install sentencepiece protobuf") from None
    model = schema.ModelProto()
    try:
        with reading(path):
            model.ParseFromString(path.read_bytes())
    except protobuf.DecodeError:
        model.Clear()
    trainer = model.trainer_spec
    if not 0 <= trainer.unk_id < len(model.pieces) or trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise Error(
            f"{path} cannot be read as a SentencePiece model: download it again, or use the model's tokenizer.json"
        )
    return model


def _model(model: Any, names: list[str]) -> tokenizers.models.Model:
    trainer, scores = model.trainer_spec, [piece.score for piece in model.pieces]
    if trainer.model_type == trainer.UNIGRAM:
        return tokenizers.models.Unigram(list(zip(names, scores, strict=True)), trainer.unk_id, trainer.byte_fallback)
    # SentencePiece stores no merges. It joins whichever two neighbours make the piece with the highest score.
    ids = {name: number for number, name in enumerate(names)}
    plain = {names[number] for number, piece in enumerate(model.pieces) if piece.type == piece.NORMAL}
    merges = [
        (name[:cut], name[cut:])
        for name in sorted(plain, key=lambda name: (-scores[ids[name]], ids[name]))
        for cut in range(1, len(name))
        if name[:cut] in plain and name[cut:] in plain
    ]
    return tokenizers.models.BPE(
        ids,
        merges,
        unk_token=names[trainer.unk_id],
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=any(piece.type == piece.USER_DEFINED for piece in model.pieces),  # No merge yields such pieces.
    )


def _use_own_spaces(backend: tokenizers.Tokenizer, settings: Any, unsplit: list[str], *, legacy: bool) -> None:
    steps: list[Any] = [normalizers.Precompiled(settings.precompiled_charsmap)] if settings.precompiled_charsmap else []
    if settings.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if settings.add_dummy_prefix and legacy:
        steps.append(normalizers.Prepend(_SPACE))  # Unlike the step below, it adds one also before a space.
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "first" if settings.add_dummy_prefix and not legacy else "never"
    splits: list[Any] = [pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)]
    if unsplit:
        longest_first = sorted(unsplit, key=len, reverse=True)
        pattern = "|".join("".join(f"\\x{{{ord(letter):x}}}" for letter in name) for name in longest_first)
        splits.append(pre_tokenizers.Split(Regex(pattern), behavior="isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    backend.decoder = _decoder(has_prefix=settings.add_dummy_prefix)


def _decoder(*, has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)
