"""Read a `torch.save` file without executing any code from it.

The file is a zip archive with one pickle, and one raw record for each tensor storage. The pickle is
loaded with `inert_pickle`, so each tensor becomes a description of where its bytes are. Only the
tensors that the caller asks for are then memory-mapped.
"""

import mmap
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sae_lens_transcoders.files import refuse_lfs_pointer
from sae_lens_transcoders.formats.inert_pickle import Inert, unpickle

MAX_PICKLE_BYTES = 32 * 2**20
"""The pickle holds no tensor data; a real one has a few kilobytes."""

_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
}


class StoredTensor(NamedTuple):
    """Where a tensor's data is in the archive, and how it is laid out."""

    storage_type: str
    record: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless it is one of the usual floating-point types."""
        return _DTYPES.get(self.storage_type)


def as_tensor(value: Any) -> StoredTensor | None:
    """The `StoredTensor` for an unpickled tensor or parameter. None for any other value."""
    match value:
        case Inert(
            name="_rebuild_parameter" | "_rebuild_parameter_with_state", arguments=[data, *_]
        ):
            return as_tensor(data)
        case Inert(
            name="_rebuild_tensor_v2" | "_rebuild_tensor_v3",
            arguments=[[_, type() as kind, str(record), *_], int(offset), [*shape], [*stride], *_],
        ) if all(isinstance(size, int) for size in (*shape, *stride)):
            return StoredTensor(kind.__name__, record, offset, tuple(shape), tuple(stride))
    return None


def as_plain(value: Any) -> Any:
    """Convert an unpickled NumPy integer to an `int`. Other values are returned unchanged."""
    match value:
        case Inert(name="scalar", arguments=[Inert(arguments=[str(kind), *_]), data]) if (
            kind.startswith(("i", "u"))
        ):
            match data:
                case Inert(name="encode", arguments=[str(text), _]):  # bytes, in protocol 2
                    return int.from_bytes(text.encode("latin-1"), "little", signed=True)
                case bytes():
                    return int.from_bytes(data, "little", signed=True)
    return value


class TorchArchive:
    """A `.pt` file, with its unpickled object in `content`. Raises ValueError if it is invalid."""

    def __init__(self, path: Path) -> None:
        self.path = path
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            _require_zip(file.read(64))
            try:
                with zipfile.ZipFile(file) as archive:
                    self._records = {i.filename.partition("/")[2]: i for i in archive.infolist()}
                    self.content = self._unpickle(archive)
            except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError) as error:
                raise ValueError(f"it is truncated or damaged ({error})") from None

    def _unpickle(self, archive: zipfile.ZipFile) -> Any:
        if "data.pkl" not in self._records:
            raise ValueError("it is a zip archive, but not one written by torch.save")
        if self._records["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle is over the limit of {MAX_PICKLE_BYTES >> 20} MiB")
        try:
            if (order := self._records.get("byteorder")) and archive.open(order).read(3) == b"big":
                raise ValueError("written on a big-endian machine")
            # Not `archive.read`, which checks CRCs: torch can be told not to write them.
            with self.path.open("rb") as file:
                file.seek(self._start_of("data.pkl"))
                data = file.read(self._records["data.pkl"].file_size)
            return unpickle(data)
        except Exception as error:
            raise ValueError(
                f"its pickle cannot be read ({type(error).__name__}: {error})"
            ) from None

    def _start_of(self, name: str) -> int:
        record = self._records.get(name)
        if record is None or record.compress_type != zipfile.ZIP_STORED or record.header_offset < 0:
            raise ValueError(f"its record {name} is missing or compressed")
        with self.path.open("rb") as file:
            file.seek(record.header_offset + 26)  # the lengths of the header's two variable fields
            if len(lengths := file.read(4)) < 4:
                raise ValueError(f"it is truncated, before its record {name}")
        return record.header_offset + 30 + sum(struct.unpack("<HH", lengths))

    def map(self, stored: StoredTensor) -> torch.Tensor:
        """Memory-map a tensor, copy-on-write: writing to it does not change the file."""
        assert stored.dtype is not None
        name = f"data/{stored.record}"
        start, size = self._start_of(name), self._records[name].file_size
        if start + size > self.path.stat().st_size:
            raise ValueError(f"it is truncated, inside its record {name}")
        # Map only this record: Linux refuses a private mapping larger than the machine's memory.
        lead = start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=start - lead
            )
        try:
            flat = torch.frombuffer(pages, dtype=stored.dtype, offset=lead)
            tensor = flat.as_strided(stored.shape, stored.stride, stored.offset)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"its record {name} does not hold its tensor ({error})") from None
        if tensor.numel() > len(flat):
            raise ValueError(f"its record {name} is smaller than its tensor {stored.shape}")
        return tensor


def _require_zip(head: bytes) -> None:
    if not head:
        raise ValueError("it is empty")
    if not b"PK\x03\x04".startswith(head[:4]):
        raise ValueError("it is not in the zip format that torch.save has written since torch 1.6")
