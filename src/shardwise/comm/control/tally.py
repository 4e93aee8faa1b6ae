"""What ranks say in a round, and what follows from it. Pure functions on JSON values."""

from collections import Counter
from enum import Enum, auto
from typing import Any, Literal, NotRequired, TypedDict

from shardwise.comm.control import schedule
from shardwise.comm.control.activity import name_ranks

# sync:    wants gradients delivered, and fits with whatever the others do
# attempt: an operation that is best made together, but can be made alone
# write:   an operation that every rank must make
# confirm: a collective in the middle of a write
# meet:    a layer that some ranks must run together, while the others may be waiting for anything
# exit:    the program has ended
Kind = Literal["sync", "attempt", "write", "confirm", "meet", "exit"]

_RANKS_NAMED = 8


class Offer(TypedDict):
    priority: int  # the lowest runs first, which lets a rank that is behind catch up
    steps: list[int]
    prefetch: int


class Intent(TypedDict):
    """What some ranks, all alike, have come for."""

    kind: Kind
    doing: str
    details: str
    history: list[int]  # the number of gradients cleared, and a digest of all changes made without a barrier
    fresh: bool
    ranks: list[int]  # the first few
    count: int
    line: str


class Tally(TypedDict):
    offer: Offer | None
    intents: list[Intent]
    used: dict[str, str]  # for each bucket, a hexadecimal mask of the parameters that got a gradient
    values: list[tuple[int, Any]]
    shortage: NotRequired[str | None]  # A rank has run out of memory, and this is what all of them raise.
    for_first: NotRequired[bool]  # The values go no further than the first rank.
    busiest: NotRequired[list[Any] | None]  # a timed step's number, the most seconds of work in it, and whose
    queued: dict[str, int] | None  # the user's collectives on each group's stream; None if ranks differ in that


class Verdict(Enum):
    TOGETHER = auto()  # every rank does the same
    ALONE = auto()  # this rank goes on by itself
    AGAIN = auto()  # other ranks go on, and this one waits for the next round
    CONFLICT = auto()


def merge(first: Tally, second: Tally) -> Tally:
    used = dict(first["used"])
    for bucket, mask in second["used"].items():
        used[bucket] = f"{int(mask, 16) | int(used.get(bucket, '0'), 16):x}"
    return {
        "offer": _merge_offers(first["offer"], second["offer"]),
        "intents": _merge_intents(first["intents"] + second["intents"]),
        "used": used,
        "values": first["values"] + second["values"],
        "for_first": first.get("for_first", False) and second.get("for_first", False),
        "shortage": first.get("shortage") or second.get("shortage"),
        "busiest": _merge_busiest(first.get("busiest"), second.get("busiest")),
        "queued": _merge_queued(first["queued"], second["queued"]),
    }


def for_other_ranks(decision: Tally) -> Tally:
    return {**decision, "values": []} if decision.get("for_first") else decision


def _merge_busiest(first: list[Any] | None, second: list[Any] | None) -> list[Any] | None:
    """None until every rank has the figure of one step."""
    return max(first, second) if first and second and first[0] == second[0] else None


def _merge_queued(first: dict[str, int] | None, second: dict[str, int] | None) -> dict[str, int] | None:
    if first is None or second is None:
        return None
    shared = {group: count for group, count in first.items() if group in second}
    return shared if shared.items() <= second.items() else None


def _merge_offers(first: Offer | None, second: Offer | None) -> Offer | None:
    if first is None or second is None:
        return first or second
    if first["priority"] != second["priority"]:
        return min(first, second, key=lambda offer: offer["priority"])
    steps = schedule.union(first["steps"], second["steps"])
    return {"priority": first["priority"], "steps": steps, "prefetch": max(first["prefetch"], second["prefetch"])}


def _merge_intents(intents: list[Intent]) -> list[Intent]:
    merged: dict[object, Intent] = {}
    for intent in intents:
        key = (intent["kind"], intent["doing"], intent["details"], *intent["history"])
        if (alike := merged.get(key)) is None:
            merged[key] = intent.copy()
        else:
            alike["ranks"] = sorted(alike["ranks"] + intent["ranks"])[:_RANKS_NAMED]
            alike["count"] += intent["count"]
            alike["fresh"] |= intent["fresh"]
    return list(merged.values())


def in_step(intents: list[Intent]) -> bool:
    """Whether all ranks have cleared the same gradients, so that new ones can be delivered."""
    return len({tuple(intent["history"]) for intent in intents if intent["kind"] != "exit"}) <= 1


def verdict(mine: Intent, intents: list[Intent]) -> Verdict:
    """What this rank does after a round in which nobody offered a schedule."""
    if len(intents) == 1:
        return Verdict.TOGETHER
    kinds = {intent["kind"] for intent in intents}
    if "confirm" in kinds:
        return Verdict.CONFLICT
    if kinds == {"exit"}:
        return Verdict.TOGETHER
    able = [intent for intent in intents if intent["kind"] in ("sync", "attempt")]
    if not in_step(intents):
        # A rank that reads something alone between step() and zero_grad() is merely behind.
        cleared = [intent["history"][0] for intent in intents if intent["kind"] != "exit"]
        able = [intent for intent in able if intent["history"][0] == min(cleared) < max(cleared)]
        if any(intent["fresh"] for intent in able):
            return Verdict.CONFLICT
    if not able and "meet" in kinds:  # Nobody else can move, so all who will ever come are here.
        return Verdict.ALONE if mine["kind"] == "meet" else Verdict.AGAIN
    if not able:
        return Verdict.CONFLICT
    # Gradient syncs go first: the ranks that made them may be on their way to the others' attempt.
    first = [intent for intent in able if intent["kind"] == "sync"] or able
    goes = any(mine["kind"] == intent["kind"] and mine["history"] == intent["history"] for intent in first)
    return Verdict.ALONE if goes else Verdict.AGAIN


def complete_meetings(values: list[tuple[int, Any]]) -> dict[int, Any]:
    """The value of each rank whose meeting, a range of ranks and their purpose, has all its members."""
    came = {rank: said for rank, said in values if isinstance(said, dict) and "meeting" in said}
    present = Counter(tuple(said["meeting"]) for said in came.values())
    complete = {meeting for meeting, count in present.items() if count == meeting[1] - meeting[0]}
    return {rank: said["value"] for rank, said in came.items() if tuple(said["meeting"]) in complete}


def describe_conflict(intents: list[Intent]) -> str:
    parts = [f"{name_ranks(i['ranks'], i['count'])}: {i['doing']}, at {i['line']}" for i in intents[:_RANKS_NAMED]]
    if any(intent["kind"] == "meet" for intent in intents):
        hint = (
            "With expert_parallel= or sequence_parallel=, the ranks of a group must run those layers together, forward "
            "and backward, with the same number of micro-batches"
        )
    elif not in_step(intents):
        hint = "They have cleared or replaced different gradients, or an optimizer step failed on only some of them"
    elif len({intent["doing"] for intent in intents}) == 1:
        hint = "The operation is the same, but its tensors or values differ"
    else:
        hint = "Every rank must make each write to weights, gradients or optimizer state, in the same order"
    return f"ranks disagree. {'; '.join(parts)}. {hint}"
