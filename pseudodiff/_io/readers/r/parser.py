"""Parse an .rds file into a tree of rdata's `RObject`. Functions and byte code stay inert data."""

import bz2
import gzip
import lzma
from compression import zstd
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from rdata.parser import DEFAULT_ALTREP_MAP, CharFlags, RObject, RObjectInfo, RObjectType
from rdata.parser._parser import BYTECODE_SPECIAL_SET, parse_r_object_info
from rdata.parser._xdr import ParserXDR

from pseudodiff._errors import InputError

DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open, b"(\xb5": zstd.open}
XDR_MAGIC = b"X\n"
WORKSPACE_MAGIC = b"RD"
READ_CHUNK_BYTES = 2**22
NA_STRING_LENGTH = -1
# Type codes of R's serialize.c that rdata does not implement, and the implemented types with the same encoding.
TYPE_SUBSTITUTES = {
    250: RObjectType.BASEENV,  # the base namespace
    252: RObjectType.MISSINGARG,  # the value of an unevaluated promise
    248: RObjectType.NAMESPACE,  # an attached package
}
_BYTECODE_TYPE_CODES = {object_type.value for object_type in BYTECODE_SPECIAL_SET}


def parse_rds(path: Path) -> RObject:
    """Parse the file at `path`. A character vector's value is a list of `str`, with `None` for NA."""
    with ExitStack() as stack:
        stream = stack.enter_context(path.open("rb"))
        # GEO compresses the output of saveRDS a second time.
        while open_decompressed := DECOMPRESSORS.get(stream.peek(2)[:2]):
            stream = stack.enter_context(open_decompressed(stream))
        magic = stream.read(len(XDR_MAGIC))
        if magic != XDR_MAGIC:
            cause = "it is a workspace from save()" if magic == WORKSPACE_MAGIC else "it is not a binary .rds file"
            raise InputError(f"Cannot read {path}: {cause}. In R, write the object with saveRDS(object, file).")
        try:
            root = _StreamParser(stream).parse_all().object
            stream.read(1)  # verifies the checksum
        except MemoryError:
            raise
        except Exception as error:  # a corrupt file can cause almost any exception type
            raise InputError(f"Cannot read {path}: it is damaged or incomplete ({error!r}). Copy it again.") from error
    return root


class _StreamParser(ParserXDR):
    """rdata's parser, reading from a stream. Its own entry point holds three copies of the data in memory."""

    def __init__(self, stream: Any) -> None:
        constructors = {
            **DEFAULT_ALTREP_MAP,
            b"deferred_string": _expand_deferred_strings,
            b"wrap_list": DEFAULT_ALTREP_MAP[b"wrap_string"],
        }
        super().__init__(memoryview(b""), expand_altrep=True, altrep_constructor_dict=constructors)
        self.file = stream
        self._unread_int: int | None = None

    def parse_int(self) -> int:
        value = self._unread_int
        self._unread_int = None
        return int.from_bytes(self.parse_string(4), signed=True) if value is None else value

    def parse_string(self, length: int) -> bytes:
        data = self.file.read(max(length, 0))
        if len(data) != length:
            raise EOFError("unexpected end of file")
        return data

    def parse_R_object(
        self, reference_list: Any = None, bytecode_rep_list: Any = None, info_int: int | None = None
    ) -> RObject:
        """Parse character vectors quickly and add the types that rdata lacks. Delegate all other objects."""
        if info_int in _BYTECODE_TYPE_CODES:
            return super().parse_R_object(reference_list, bytecode_rep_list, info_int)
        flags = self.parse_int()
        type_code = flags & 0xFF
        value: Any
        if type_code == RObjectType.STR.value:
            value = [self._parse_text() for _ in range(self.parse_int())]
        elif type_code == RObjectType.RAW.value:
            value = self.parse_string(self.parse_int())
        else:
            self._unread_int = TYPE_SUBSTITUTES[type_code].value if type_code in TYPE_SUBSTITUTES else flags
            return super().parse_R_object(reference_list)
        info = parse_r_object_info(flags)
        return RObject(info, value, self.parse_R_object(reference_list) if info.attributes else None)

    def _parse_text(self) -> str | None:
        header = self.parse_string(8)
        length = int.from_bytes(header[4:], signed=True)
        if length == NA_STRING_LENGTH:
            return None
        is_latin1 = (int.from_bytes(header[:4]) >> 12) & CharFlags.LATIN1.value
        return self.parse_string(length).decode("latin-1" if is_latin1 else "utf-8", "replace")

    def _parse_array_values(self, dtype: Any, length: int) -> np.ndarray:
        values = np.empty(length, dtype)
        chunk_length = READ_CHUNK_BYTES // values.itemsize
        for start in range(0, length, chunk_length):
            chunk = values[start : start + chunk_length]
            chunk[:] = np.frombuffer(self.parse_string(chunk.nbytes), values.dtype.newbyteorder(">"))
        return values


def _expand_deferred_strings(state: RObject) -> tuple[RObjectInfo, list[str | None]]:
    """Expand the result of `as.character` on numbers. rdata's version fails on NA."""
    numbers, penalty = state.value
    is_missing = np.ma.getmaskarray(numbers.value) | np.isnan(np.ma.getdata(numbers.value))
    filled = RObject(numbers.info, np.where(is_missing, 0, np.ma.getdata(numbers.value)), None)
    info, strings = DEFAULT_ALTREP_MAP[b"deferred_string"](RObject(state.info, (filled, penalty), None))
    return info, [None if missing else item.value.decode() for item, missing in zip(strings, is_missing, strict=True)]
