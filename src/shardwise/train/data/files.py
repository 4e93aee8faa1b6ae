"""Find a user's data files, and open them as text whatever way they were saved."""

import codecs
import gzip
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from shardwise.errors import UsageError

ROW_LIMIT = 16 * 2**20  # Characters. A quote or a brace left open must not pull a whole file into memory.
CHUNK = 2**16

_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    ".csv": "csv",
}
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
# `_chunks` turns each byte that does not fit into one of these.
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_WORD_OF_BAD_BYTES = re.compile("[\udcc0-\udcff][\udc80-\udcff]{4}")
_NOT_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


class DataError(UsageError):
    """A data file is broken or ambiguous. The message starts with the place."""

    def __init__(self, place: object, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


@dataclass
class Notes:
    """What was skipped, cut or guessed while reading: how often, and where first."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, place: object) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, str(place))

    def lines(self) -> list[str]:
        return [
            f"{what}: {count:,} ({'first: ' * (count > 1)}{self.first[what]})" for what, count in self.counts.items()
        ]


def at(path: Path, line: int) -> str:
    return f"{path}, line {line}"


def too_long(place: str, hint: str) -> DataError:
    return DataError(place, f"a row may have at most {ROW_LIMIT:,} characters, and this one has more; {hint}")


def format_of(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def find_files(names: Sequence[str], notes: Notes) -> list[Path]:
    """The files named, and the data files under the folders named, in an order that is the same on every host."""
    files = []
    for path in (Path(name).expanduser() for name in names):
        if path.is_dir():
            files += _files_under(path, notes)
        elif path.is_file():
            files.append(path)
        else:
            raise DataError(path, "it is not a regular file" if path.exists() else "no such file or folder")
    return files


def _files_under(folder: Path, notes: Notes) -> list[Path]:
    def hidden(path: Path) -> bool:
        return any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)

    found = sorted(path for path in folder.rglob("*") if not path.is_dir() and not hidden(path))
    known = [path for path in found if format_of(path)]
    # Text beside tables is a README or a licence.
    chosen = [path for path in known if format_of(path) != "text"] or known
    if not chosen:
        raise DataError(folder, f"the folder has no data files ({', '.join(sorted(_FORMATS))})")
    for path in sorted(set(found) - set(chosen)):
        notes.add("files left out as not data", path)
    return chosen


def open_text(path: Path, notes: Notes) -> IO[str]:
    """Open a file in the encoding that it was saved in, with every kind of line end read as a line feed."""
    encoding = _declared_encoding(path) or "utf-8"
    fault = _first_fault(path, encoding)
    if fault and encoding == "utf-8" and _may_be_windows_1252(path):
        encoding = "cp1252"
        fault = _first_fault(path, encoding)
        notes.add("files read as Windows-1252, since they are not UTF-8", path)
    if fault:
        raise fault
    return io.TextIOWrapper(_open(path), encoding)


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _declared_encoding(path: Path) -> str | None:
    with _open(path) as file:
        head = file.read(4096)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(path, "this is an Office document or a zip archive; save it as CSV or text, or unpack it")
    for marks, encoding in _MARKS:
        if head.startswith(marks):
            return encoding
    # UTF-16 with no mark shows in the zero byte that each Latin letter, digit, space and line end has.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 20, 4 * min(even, odd), 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _chunks(path: Path, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(_open(path), encoding, errors="shardwise.mark") as file:
        yield from iter(lambda: file.read(CHUNK), "")


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Like "surrogateescape", which gives up on bytes below 128, as a broken UTF-16 file has."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC80 | byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("shardwise.mark", _mark_bad_bytes)


def _first_fault(path: Path, encoding: str) -> DataError | None:
    line = 1
    for chunk in _chunks(path, encoding):
        if "\0" in chunk:
            line += chunk.count("\n", 0, chunk.index("\0"))
            return DataError(at(path, line), "there is a NUL byte here, so this is not a text file, or it is damaged")
        if not chunk.isascii() and (bad := _BAD_BYTE.search(chunk)):
            name = "UTF-8 or Windows-1252" if encoding in ("utf-8", "cp1252") else encoding.upper().removesuffix("-SIG")
            line += chunk.count("\n", 0, bad.start())
            return DataError(at(path, line), f"the file's encoding is not {name} throughout; save it as UTF-8")
        line += chunk.count("\n")
    return None


def _may_be_windows_1252(path: Path) -> bool:
    """Nearly any bytes decode as Windows-1252, so rule out what it would garble: damaged UTF-8, and other scripts."""
    bad = good = 0
    for chunk in _chunks(path, "utf-8"):
        if _WORD_OF_BAD_BYTES.search(chunk):
            return False
        bad += len(_BAD_BYTE.findall(chunk))
        good += len(_NOT_ASCII.findall(chunk))
    return good * 20 < bad  # A few pairs of Windows-1252 letters are valid UTF-8 by chance.
