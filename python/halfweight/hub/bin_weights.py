"""Rewrites PyTorch `.bin` weights as safetensors, once, in a cache.

Each source folder has a folder in the cache, called its slot, with at most one copy. A copy is named after a hash of
the source files' state, and gets that name only once it is complete, so a stale or partial copy is never used.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
import zipfile
from pathlib import Path

from halfweight import _native
from halfweight.base.files import read_json_object
from halfweight.base.progress import progress_bars
from halfweight.base.signals import unwinding_on_termination
from halfweight.errors import Error
from halfweight.hub.bin_file import convert_file

BIN = "pytorch_model.bin"
BIN_INDEX = "pytorch_model.bin.index.json"
SAFETENSORS = "model.safetensors"
SAFETENSORS_INDEX = "model.safetensors.index.json"

_log = logging.getLogger("halfweight")


def has_safetensors(folder: Path) -> bool:
    return os.path.lexists(folder / SAFETENSORS) or os.path.lexists(folder / SAFETENSORS_INDEX)


def as_safetensors(folder: Path) -> Path:
    """`folder`, or if it has only `.bin` weights, a folder with them converted and with links to its other files."""
    # A download that skipped the safetensors files may have left their index, so an index alone does not count.
    shards = [] if any(folder.glob("*.safetensors")) and has_safetensors(folder) else _shards(folder)
    if not shards:
        return folder
    _native.check_config(folder)
    source = folder.resolve()
    slot = _cache() / _digest(source)
    copy = slot / _state(shards)
    try:
        if _is_whole(copy, shards):  # Using it writes nothing, so the cache may be read-only.
            _link_other_files(source, copy)
            return copy
        slot.mkdir(parents=True, exist_ok=True)
        with (slot / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _link(slot / "source", source)
            if not _is_whole(copy, shards):
                _remove_unusable_copies(slot)
                _write_copy(shards, copy)
                _log.warning("converted the .bin weights to safetensors; the copy in %s serves later runs", slot)
            _link_other_files(source, copy)
    except OSError as error:
        raise Error(f"cannot write to {slot}: {error.strerror}; set XDG_CACHE_HOME to another folder") from None
    return copy


def source_of(folder: Path) -> Path:
    """The folder that `as_safetensors` was given when it returned this one."""
    return folder.parent / "source" if folder.parent.parent == _cache() else folder


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "halfweight" / "converted"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _shards(folder: Path) -> list[Path]:
    if os.path.lexists(folder / BIN):
        return [folder / BIN]
    if not (folder / BIN_INDEX).exists():
        return []
    shard_of = read_json_object(folder / BIN_INDEX).get("weight_map")
    names = list(shard_of.values()) if isinstance(shard_of, dict) else []
    if not names or not all(isinstance(name, str) and name.isprintable() and "/" not in name for name in names):
        raise Error(f"{folder / BIN_INDEX} does not map tensors to files of its own folder: download it again")
    return [folder / name for name in sorted(set(names))]


def _state(shards: list[Path]) -> str:
    try:
        return _digest(list(map(_shard_state, shards)))
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}; download the model again") from None


def _shard_state(shard: Path) -> object:
    """A fingerprint of the file. It avoids the inode where it can, since container images do not preserve that."""
    status = shard.stat()
    checksums = []
    # The file is a zip archive, whose directory has a checksum of each tensor, unless PyTorch was told to write zeros.
    with contextlib.suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(shard) as archive:
        checksums = [entry.CRC for entry in archive.infolist()]
    return status.st_size, int(status.st_mtime), checksums if any(checksums) else (status.st_ino, status.st_ctime_ns)


def _converted_names(shards: list[Path]) -> list[str]:
    """The files of a whole copy: one for each shard, then the index if there is one."""
    count = len(shards)
    if count == 1:
        return [SAFETENSORS]
    return [*(f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)), SAFETENSORS_INDEX]


def _is_whole(copy: Path, shards: list[Path]) -> bool:
    return all((copy / name).exists() for name in _converted_names(shards))


def _link(link: Path, target: Path) -> None:
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)


def _link_other_files(source: Path, copy: Path) -> None:
    """Links to the source's config and tokenizer, so that later edits to them take effect."""
    for entry in copy.iterdir():
        if entry.is_symlink() and not os.path.lexists(source / entry.name):
            entry.unlink(missing_ok=True)
    for entry in source.iterdir():
        if entry.suffix not in (".bin", ".safetensors") and entry.name != SAFETENSORS_INDEX:
            _link(copy / entry.name, entry)


def _remove_unusable_copies(slot: Path) -> None:
    """Removes the copies in `slot`, which the caller has locked, and the slots whose source folder is gone."""
    for entry in slot.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
    for other in slot.parent.iterdir():
        with contextlib.suppress(OSError), (other / "lock").open() as lock:  # A slot in use or out of reach stays.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                (other / "source").stat()
            except FileNotFoundError:
                shutil.rmtree(other)


@unwinding_on_termination()
def _write_copy(shards: list[Path], copy: Path) -> None:
    needed, free = sum(shard.stat().st_size for shard in shards), shutil.disk_usage(copy.parent).free
    if needed > free:
        raise Error(
            f"converting the .bin weights takes {needed / 1e9:.1f} GB, but the disk of {copy.parent} has "
            f"{free / 1e9:.1f} GB free: make room, or set XDG_CACHE_HOME to another folder"
        )
    partial = copy.with_name("partial")
    partial.mkdir()
    try:
        file_of: dict[str, str] = {}
        with progress_bars() as progress:
            for shard, name in zip(shards, _converted_names(shards), strict=False):
                try:
                    file_of |= dict.fromkeys(convert_file(shard, partial / name, progress), name)
                except Error:
                    _require_unchanged(shards, copy)  # A source that was cut short can look like any other failure.
                    raise
        if len(shards) > 1:
            with (partial / SAFETENSORS_INDEX).open("w") as index:
                json.dump({"metadata": {}, "weight_map": file_of}, index)
                index.flush()
                os.fsync(index)
        _require_unchanged(shards, copy)
        partial.rename(copy)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _require_unchanged(shards: list[Path], copy: Path) -> None:
    if _state(shards) != copy.name:
        raise Error(f"the weights in {shards[0].parent} were cut short or changed while they were read: try again")
