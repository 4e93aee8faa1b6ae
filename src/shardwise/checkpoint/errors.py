"""What can go wrong with a checkpoint."""

from dataclasses import dataclass, field

from shardwise.errors import ShardwiseError


class CheckpointError(ShardwiseError):
    """A checkpoint could not be written or read."""


class DeniedError(CheckpointError):
    """The store refused access."""


class DamagedError(CheckpointError):
    """The stored bytes are not the ones that were saved."""


class MismatchError(CheckpointError):
    """The checkpoint is sound, but does not fit the state that it was to be loaded into."""


@dataclass
class Mismatch:
    """What `load` could not match. It is false when everything matched."""

    missing: list[str] = field(default_factory=list)
    """Keys of the live state that the checkpoint lacks."""
    unexpected: list[str] = field(default_factory=list)
    """Keys of the checkpoint that the live state lacks."""
    incompatible: dict[str, str] = field(default_factory=dict)
    """Keys that both have but that do not fit, with the reason."""

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.incompatible)

    def __str__(self) -> str:
        kinds = {
            "missing from the checkpoint": self.missing,
            "only in the checkpoint": self.unexpected,
            "incompatible": [f"{key} ({reason})" for key, reason in self.incompatible.items()],
        }
        return "; ".join(f"{kind}: {_some(keys)}" for kind, keys in kinds.items() if keys) or "everything matched"


def _some(keys: list[str], most: int = 8) -> str:
    return ", ".join(keys[:most]) + (f" and {len(keys) - most} more" if len(keys) > most else "")
