"""Open a data file as text, however it was compressed and encoded."""

import codecs
import contextlib
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import chardet
import fsspec.compression
import pyarrow as pa

from shardwise.train.data.files import CHUNK, DataError, Notes, at, compression_of, format_of, is_hidden

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Nearly any bytes decode as Windows-1252, so the detector may also answer with these, and is then not followed.
_OTHER_SCRIPTS = ("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "euc-jp", "gbk", "big5", "cp949")

_BAD_BYTE = re.compile("[\udc80-\udcff]")
_MISREAD_AS_1252 = re.compile("[\udc80-\udcff]|[ÂÃ][\xa0-\xbf]|â€")  # As UTF-8 with one damaged byte would be.


@dataclass(frozen=True)
class TextFile:
    path: Path
    format: str | None
    encoding: str

    @contextlib.contextmanager
    def open(self, errors: str = "strict") -> Iterator[IO[str]]:
        """Every kind of line end is read as a line feed."""
        with _open(self.path) as file, io.TextIOWrapper(file, self.encoding, errors) as text:
            yield text


def text_file(path: Path, encoding: str | None, notes: Notes) -> TextFile:
    """A file that decodes from its start to its end: in `encoding`, or else in the one that it is found to have."""
    kind = format_of(path) or (format_of(Path(_only_member(path))) if compression_of(path) == "zip" else None)
    with _open(path) as raw:
        if raw.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise DataError(path, "this is an Office document or a zip archive; save it as CSV or text, or unpack it")
    found = encoding or _detect(path)
    if not encoding and found == "cp1252" and not _fault(file := TextFile(path, kind, found), _MISREAD_AS_1252):
        notes.add("files read as Windows-1252, since they are not UTF-8", path)
        return file
    file = TextFile(path, kind, found if encoding or found in _UNICODE else "utf-8")
    if (fault := _fault(file, _BAD_BYTE)) is None:
        if not encoding and found in ("utf-16-le", "utf-16-be"):
            notes.add("files read as UTF-16, though they have no byte-order mark", path)
        return file
    line, has_nul = fault
    if has_nul:
        raise DataError(at(path, line), "there is a NUL byte here, so this is not a text file, or it is damaged")
    name = encoding or ("UTF-8 or Windows-1252" if file.encoding == "utf-8" else found.upper().removesuffix("-SIG"))
    hint = "" if found in (file.encoding, "cp1252") else f", which may be {found}"
    cause = f"the file's encoding is not {name} throughout; save it as UTF-8, or give the right --encoding{hint}"
    raise DataError(at(path, line), cause)


def _detect(path: Path) -> str:
    with _open(path) as file:
        # Plain ASCII tells nothing, and the first other byte may be gigabytes in.
        telling = (chunk for chunk in iter(lambda: file.read(CHUNK), b"") if not chunk.isascii() or b"\0" in chunk)
        sample = b"".join(itertools.islice(telling, 4))
    found = chardet.detect(sample, include_encodings=("ascii", "cp1252", *_UNICODE, *_OTHER_SCRIPTS))["encoding"]
    return "utf-8" if found in (None, "ascii") else codecs.lookup(str(found)).name


def _fault(file: TextFile, bad: re.Pattern[str]) -> tuple[int, bool] | None:
    """The first line that is not sound text, and whether that is for a NUL."""
    line = 1
    try:
        with file.open("surrogateescape") as text:
            while piece := text.readline(CHUNK):
                if "\0" in piece or (not piece.isascii() and bad.search(piece)):
                    return line, "\0" in piece
                line += piece.endswith("\n")
    except UnicodeError:  # Only bytes above 127 can be escaped.
        return line, False
    return None


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    compression = compression_of(path)
    with path.open("rb") as raw:
        if compression == "zstd":  # fsspec's reader takes a file that was cut short for a whole one.
            file = io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
        else:
            member = {"filename": _only_member(path)} if compression == "zip" else {}
            file = fsspec.compression.compr[compression](raw, mode="rb", **member)
        with file:
            yield file


def _only_member(path: Path) -> str:
    """fsspec would read an archive's first file, and pass over the rest in silence."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not is_hidden(Path(name))]
    if len(names) != 1:
        raise DataError(path, f"the archive has {len(names)} files, not one; unpack it, and give the folder")
    return names[0]
