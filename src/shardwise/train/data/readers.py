"""One streaming reader a format. Each gives values as they were typed: nothing is parsed as a number or as missing."""

import csv
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwise.train.data.files import CHUNK, ROW_LIMIT, DataError, Notes, at, format_of, open_text, too_long
from shardwise.train.data.rows import Columns, Row, fold, position

_BOM = "\ufeff"  # Found past the start in files that were joined with `cat`.
_END_OF_DOS_FILE = "\x1a"


def read_rows(path: Path, columns: Columns, notes: Notes) -> Iterator[Row]:
    row = None
    try:
        for row in _rows(path, columns, notes):
            yield row
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise DataError(path, f"cannot read it: {getattr(error, 'strerror', None) or error}") from error
    if row is None:
        notes.add("files with no rows", path)


def _rows(path: Path, columns: Columns, notes: Notes) -> Iterator[Row]:
    kind = format_of(path)
    if kind == "parquet":
        yield from _parquet_rows(path, columns)
        return
    with open_text(path, notes) as file:
        if kind == "json":
            yield from _json_rows(path, file, columns)
        elif kind in ("csv", "tsv"):
            yield from _table_rows(path, file, columns, notes)
        else:
            yield from _text_rows(path, file, columns)


# Text

# Stretches are tokenised apart, so cut where tokenisers split anyway: after a line, or else before a word.
_CUTS = (re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\S(?=\s+\S)", re.DOTALL))


def _text_rows(path: Path, file: IO[str], columns: Columns) -> Iterator[Row]:
    if (asked := columns.asked()) and asked.kind != "text":
        raise DataError(path, "plain text has no columns; a table's name must end in .csv, .tsv, .json(l) or .parquet")
    text, line, starts = "", 1, True
    while chunk := file.read(CHUNK):
        text += chunk.replace(_BOM, "")
        if starts:
            text = text.lstrip("\n")
        if len(text) > CHUNK:
            cut = next((match.end() for pattern in _CUTS if (match := pattern.match(text))), CHUNK)
            yield Row("text", (text[:cut],), at(path, line), starts, ends=False)
            text, line, starts = text[cut:], line + text.count("\n", 0, cut), False
    yield Row("text", (text.rstrip(_END_OF_DOS_FILE).rstrip(),), at(path, line), starts)


# CSV and TSV

_NO_DELIMITER = "\0"  # For a file of one column, where a comma is text. `open_text` has ruled NUL out.
_HEADER_WITHIN = 30  # Lines.


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # Written as "a, b".


def _table_rows(path: Path, file: IO[str], columns: Columns, notes: Notes) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    header = _find_header(path, file, columns, notes)
    if header is None:
        return
    choice = columns.choose(header.names, at(path, header.line))
    wanted = [position(name, header.names, at(path, header.line)) or 0 for name in choice.names]
    width, folded = _width(header.names), [fold(name) for name in header.names]
    for line, cells in _records(path, file, header, _quoting(path, file, header)):
        if not _width(cells):
            notes.add("blank rows skipped", at(path, line))
        elif len(cells) < width or _width(cells) > len(header.names):
            raise DataError(
                at(path, line),
                f"the header has {width} fields and this row has {len(cells)}; "
                f"a value with a line break or {header.delimiter!r} in it must be in double quotes",
            )
        elif width > 1 and all(
            len(cell) < 200 and fold(cell) == name for cell, name in zip(cells, folded, strict=False)
        ):
            notes.add("repeated headers skipped", at(path, line))
        else:
            yield Row(choice.kind, tuple(cells[index] for index in wanted), at(path, line))


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that spreadsheets add on the right."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index].strip()), 0)


def _lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(ROW_LIMIT + 1), ""), 1):
        if len(line) > ROW_LIMIT:
            raise too_long(at(path, number), "split it")
        yield number, line.removeprefix(_BOM).removesuffix(_END_OF_DOS_FILE)


def _find_header(path: Path, file: IO[str], columns: Columns, notes: Notes) -> _Header | None:
    """The widest of the first lines that has the wanted columns, or else the widest, for the error to show."""
    filled = ((number, line) for number, line in _lines(path, file) if line.strip(",;\t| \n"))
    lines = list(itertools.islice(filled, _HEADER_WITHIN))
    delimiters = "\t,;|" if format_of(path) == "tsv" else ",;\t|"
    headers = [_as_header(number, line[:CHUNK], delimiter) for number, line in lines for delimiter in delimiters]
    if not headers:
        return None
    matching = [header for header in headers if columns.matches(header.names)]
    if not matching:
        return next((header for header in headers[: 5 * len(delimiters)] if _looks_like_names(header)), headers[0])
    # Only a lone word can be a title by chance. Otherwise the first line that matches is the header.
    header = next((header for header in matching if _width(header.names) > 1), matching[0])
    header = max((other for other in matching if other.line == header.line), key=lambda other: len(other.names))
    above = [other for other in headers if other.line < header.line and other.delimiter == header.delimiter]
    tables = [other for other in above if _width(other.names) >= _width(header.names) > 1]
    if tables and not columns.asked():  # The usual name was a value, as in a column of types that says "text".
        return tables[0]
    for number, _ in lines:
        if number < header.line:
            notes.add("lines above the header skipped", at(path, number))
    return header


def _looks_like_names(header: _Header) -> bool:
    return _width(header.names) > 1 and all(len(name.split()) <= 3 for name in header.names)


def _as_header(number: int, line: str, delimiter: str) -> _Header:
    names = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
    spaced = line.count(f"{delimiter} ") == len(names) - 1 > 0
    return _Header(number, names, delimiter if len(names) > 1 else _NO_DELIMITER, spaced)


def _quoting(path: Path, file: IO[str], header: _Header) -> bool:
    """Whether double quotes delimit values. Spreadsheets quote in TSV too; most other programs write them as text."""
    if header.delimiter == "\t" or (header.delimiter == _NO_DELIMITER and format_of(path) == "tsv"):
        return _parses(path, file, header, quoted=True) or not _parses(path, file, header, quoted=False)
    return True


def _parses(path: Path, file: IO[str], header: _Header, *, quoted: bool) -> bool:
    width = _width(header.names)
    try:
        return all(len(cells) >= width or not _width(cells) for _, cells in _records(path, file, header, quoted))
    except DataError:
        return False


def _records(path: Path, file: IO[str], header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it starts."""
    reader = csv.reader(
        (line for number, line in _lines(path, file) if number > header.line),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(at(path, line), "is a double quote left open?") from None
        if "end of data" in str(error):
            raise DataError(at(path, line), "a double quote opens in this row and is never closed") from None
        cause = 'a quoted value in this row goes on after its closing quote; write a quote inside a value as ""'
        raise DataError(at(path, line), cause) from None


# JSON and JSON Lines


class JsonObject(list[tuple[str, Any]]):
    """An object's members in order, so that a repeated key is seen and not lost."""

    def names(self) -> list[str]:
        return [name for name, _ in self]

    def member(self, name: str, place: str) -> Any:
        index = position(name, self.names(), place)
        return None if index is None else self[index][1]


DECODER = json.JSONDecoder(
    object_pairs_hook=JsonObject, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=True
)
_BETWEEN_ROWS = re.compile(rf"[\s,\[\]\x1e{_BOM}{_END_OF_DOS_FILE}]*")


def _json_rows(path: Path, file: IO[str], columns: Columns) -> Iterator[Row]:
    choice = None
    for place, record in _unwrapped(_json_objects(path, file), columns):
        choice = choice or columns.choose(record.names(), place)
        values = tuple(record.member(name, place) for name in choice.names)
        if record and all(value is None for value in values):
            columns.choose(record.names(), place)  # A row of another shape altogether is a fault, not an empty row.
        yield Row(choice.kind, values, place)


def _unwrapped(objects: Iterable[tuple[str, JsonObject]], columns: Columns) -> Iterator[tuple[str, JsonObject]]:
    """Open objects such as `{"version": 1, "data": [rows]}`."""
    for place, record in objects:
        lists = [
            value
            for _, value in record
            if type(value) is list and value and all(isinstance(item, JsonObject) for item in value)
        ]
        if len(lists) == 1 and not columns.matches(record.names()) and columns.matches(lists[0][0].names()):
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(lists[0], 1))
        else:
            yield place, record


def _json_objects(path: Path, file: IO[str]) -> Iterator[tuple[str, JsonObject]]:
    """The objects of a file, whether they stand one to a line, spread over lines, or in an array."""
    text, start, line, open_arrays = "", 0, 1, 0
    while True:
        gap = _BETWEEN_ROWS.match(text, start)[0]  # type: ignore[index]  # The pattern matches the empty string.
        start, line, open_arrays = start + len(gap), line + gap.count("\n"), open_arrays + gap.count("[")
        open_arrays -= gap.count("]")
        if start < len(text) and text[start] != "{":
            found = text[start : start + 30].partition("\n")[0]
            raise DataError(at(path, line), f'expected an object such as {{"text": "..."}}, and found {found!r}')
        try:
            record, stop = DECODER.raw_decode(text, start)
        except RecursionError:
            raise DataError(at(path, line), "this row is nested too deeply") from None
        except json.JSONDecodeError as error:
            held = len(text) - start
            # No token of JSON spans lines, so a fault with a line end after it is not for want of more text.
            if text.find("\n", error.pos) < 0:
                if held >= ROW_LIMIT:
                    raise too_long(at(path, line), "write one object a line (JSON Lines)") from None
                if more := file.read(min(max(CHUNK, held), ROW_LIMIT - held)):
                    text, start = text[start:] + more, 0
                    continue
            if held:
                raise _not_json(path, line, text[start : error.pos], error) from None
            break
        yield at(path, line), record
        start, line = stop, line + text.count("\n", start, stop)
    if open_arrays:
        raise DataError(at(path, line), "the square brackets do not match up; is the file cut short?")


def _not_json(path: Path, line: int, read: str, error: json.JSONDecodeError) -> DataError:
    last_line, column = line + read.count("\n"), len(read) - read.rfind("\n")
    where = f"character {column} of the row" if last_line == line else f"line {last_line}, column {column}"
    return DataError(at(path, line), f"this row is not valid JSON: {error.msg.removesuffix(' at').lower()} at {where}")


# Parquet


def _parquet_rows(path: Path, columns: Columns) -> Iterator[Row]:
    with pq.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False) as file:
        header = file.schema_arrow.names
        choice = columns.choose(header, str(path))
        names = [header[position(name, header, str(path)) or 0] for name in choice.names]
        batches = file.iter_batches(256, columns=list(dict.fromkeys(names)), use_threads=False)
        for number, record in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield Row(choice.kind, tuple(record[name] for name in names), f"{path}, row {number}")
