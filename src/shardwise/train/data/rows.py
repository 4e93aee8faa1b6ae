"""What the readers give, and how they pick columns."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardwise.train.data.files import DataError

Kind = Literal["text", "pair", "chat"]


class Row(NamedTuple):
    """One record of a table, or one stretch of a text file."""

    kind: Kind
    values: tuple[Any, ...]
    place: str
    starts: bool = True  # Whether it starts a document, and whether it ends one.
    ends: bool = True


class Choice(NamedTuple):
    kind: Kind
    names: tuple[str, ...]


@dataclass(frozen=True)
class Columns:
    """The columns that the user asked for. With none, the usual names are looked for."""

    text: str | None = None
    source: str | None = None
    target: str | None = None
    messages: str | None = None

    def asked(self) -> Choice | None:
        if self.source is not None and self.target is not None:
            return Choice("pair", (self.source, self.target))
        if self.messages is not None:
            return Choice("chat", (self.messages,))
        return None if self.text is None else Choice("text", (self.text,))

    def matches(self, header: Sequence[str]) -> list[Choice]:
        asked = self.asked()
        present = {fold(name) for name in header}
        return [choice for choice in ([asked] if asked else _USUAL) if present.issuperset(map(fold, choice.names))]

    def choose(self, header: Sequence[str], place: str) -> Choice:
        matches = self.matches(header)
        if len(matches) == 1:
            return matches[0]
        found = ", ".join(repr(name.strip()[:40]) for name in header[:20]) or "none"
        if asked := self.asked():
            missing = next(name for name in asked.names if fold(name) not in map(fold, header))
            raise DataError(place, f"there is no column {missing!r}; the columns are {found}")
        raise DataError(
            place,
            f"say which to train on of the columns {found}: "
            "give --text-column, or --source-column and --target-column, or --messages-column",
        )


_USUAL = (Choice("text", ("text",)), Choice("pair", ("prompt", "completion")), Choice("chat", ("messages",)))


def fold(name: str) -> str:
    """A column's name without its letter case, stray spaces and invisible characters."""
    visible = "".join(letter for letter in unicodedata.normalize("NFKC", name) if unicodedata.category(letter) != "Cf")
    return " ".join(visible.casefold().split())


def position(name: str, header: Sequence[str], place: str) -> int | None:
    """Where a column is. Between columns whose names differ only in spelling, the one spelled as asked wins."""
    found = [index for index, other in enumerate(header) if other == name]
    found = found or [index for index, other in enumerate(header) if fold(other) == fold(name)]
    if len(found) > 1:
        raise DataError(place, f"{len(found)} columns are named {name!r}; rename all but one")
    return found[0] if found else None
