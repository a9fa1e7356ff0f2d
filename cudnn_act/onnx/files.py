"""Reading and writing model files, whose external weights stay on disk."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf import json_format, message, text_format

from cudnn_act.onnx import protos

_UNREADABLE = (message.DecodeError, text_format.Error, json_format.Error, onnx.parser.ParseError)


class _ByteRange(NamedTuple):
    """Where an external tensor lies. A ``length`` of -1 reaches to the end of the file."""

    file: Path
    offset: int
    length: int


class ModelFile:
    """A model whose external data has been checked, but not loaded."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        try:
            self.model = onnx.load(path, load_external_data=False)
        except (*_UNREADABLE, UnicodeDecodeError):
            raise ValueError(
                "the file is truncated or not an ONNX model in the format that its suffix names; "
                "export or download it again"
            ) from None
        protos.check(self.model)
        self._data_files = {self._byte_range(tensor).file for tensor in self._external()}
        for tensor in self._external():
            tensor.ClearField("raw_data")  # which onnx would write into the data file

    def load(self, tensor: onnx.TensorProto) -> None:
        """Bring one external tensor's data into it."""
        path, offset, length = self._byte_range(tensor)
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")

    def save(self, path: Path) -> None:
        """Write all or nothing. In another folder, the model gets copies of its data files."""
        if not path.parent.is_dir():
            raise ValueError(f"the folder {path.parent} does not exist; create it first")
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file; give the output a file's name")
        if path.exists() and any(map(path.samefile, self._data_files)):
            raise ValueError(f"{path} holds the model's weights; give the output another name")
        with contextlib.ExitStack() as undo:
            if not path.parent.samefile(self._folder):
                self._copy_data_beside(path, undo)
            with _atomically(path) as file:
                onnx.save(self.model, file)
            undo.pop_all()

    def _external(self) -> Iterator[onnx.TensorProto]:
        return filter(protos.is_external, protos.tensors(self.model))

    def _byte_range(self, tensor: onnx.TensorProto) -> _ByteRange:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(entries.get("location", ""))
        subject = f"the external data of {tensor.name!r}"
        if location.anchor or ".." in location.parts:
            raise ValueError(f"{subject} must be inside the model's folder, but is in {location}")
        file = self._folder / location
        if not file.is_file():
            raise ValueError(f"{subject} is missing; put {location} beside the model")
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
        if offset < 0 or offset + max(length, 0) > file.stat().st_size:
            raise ValueError(f"{subject} lies past the end of {file}; download that file again")
        return _ByteRange(file, offset, length)

    def _copy_data_beside(self, output: Path, undo: contextlib.ExitStack) -> None:
        copies: dict[Path, Path] = {}
        for tensor in self._external():
            source = self._byte_range(tensor).file
            if source not in copies:
                copies[source] = target = _place_for(source, output)
                if not target.exists():
                    with source.open("rb") as original, _atomically(target) as file:
                        shutil.copyfileobj(original, file)
                    undo.callback(target.unlink)
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = copies[source].name


def _place_for(data: Path, output: Path) -> Path:
    """A free name or an equal file. Any other may hold the weights of some other model."""
    names = itertools.chain([data.name], (f"{data.name}.{n}" for n in itertools.count(1)))
    return next(
        path
        for path in map(output.with_name, names)
        if path != output
        and (not os.path.lexists(path) or (_is_plain(path) and filecmp.cmp(data, path, False)))
    )


def _is_plain(path: Path) -> bool:
    """onnx refuses external data behind a symbolic link, or with several hard links."""
    return path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1


@contextlib.contextmanager
def _atomically(path: Path) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial{path.suffix}")  # onnx goes by it
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
