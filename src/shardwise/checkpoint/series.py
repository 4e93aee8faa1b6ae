"""Numbered checkpoints in one folder."""

import operator
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from shardwise.checkpoint import background, sharing
from shardwise.checkpoint.entries import check_state
from shardwise.checkpoint.errors import CheckpointError, DamagedError
from shardwise.checkpoint.format.manifest import NAME, is_ours
from shardwise.checkpoint.load import load_with
from shardwise.checkpoint.ranks import Peers, group_for, on_every_rank, on_first_rank
from shardwise.checkpoint.save import Job, save_then
from shardwise.checkpoint.stop import StopRequest
from shardwise.checkpoint.storage import Location, open_folder
from shardwise.checkpoint.storage.claim import Claim
from shardwise.errors import UsageError

_STEP_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)


class Checkpoints:
    """Numbered checkpoints under `root`, a local path or a URL, of which the newest `keep` are kept (None: all).

    From its first save on, and for as long as this object lives, another job that would save there is refused.
    """

    def __init__(self, root: Location, keep: int | None = 3) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UsageError(f"keep must be 1 or more, or None to keep every checkpoint, not {keep!r}")
        self._folder = open_folder(root)
        self._root = os.fspath(root).rstrip("/")
        self._keep = keep
        self._damaged: set[int] = set()
        self._claim = Claim(self._folder)

    def __repr__(self) -> str:
        return f"Checkpoints({self._root!r}, keep={self._keep})"

    def path(self, step: int) -> str:
        """Where the checkpoint of this step is, or would be."""
        moved = self._folder.local and open_folder(self._root).location != self._folder.location  # by chdir
        return f"{self._folder.location if moved else self._root}/{_name(step)}"

    def steps(self) -> list[int]:
        """The steps that have a committed checkpoint, in ascending order. Any rank may ask alone."""
        return sorted(step for step, names in self._listing().items() if NAME in names)

    def save(self, step: int, state: Mapping[str, Any], *, wait: bool = True) -> Future[None] | None:
        """Save as `shardwise.save` does. Then, and only if that succeeded, delete what is no longer to be kept."""
        return save_then(self.path(step), state, wait, partial(self._prune, step), self._claim)

    @contextmanager
    def preemptible(self, state: Mapping[str, Any]) -> Iterator[Callable[[int], None]]:
        """Inside the block, SIGTERM, SIGUSR1 and Ctrl-C only ask for a stop. Every rank enters it.

        Call what it gives with the step's number, on every rank, after each step. If any rank has been asked to
        stop, all save `state` as that step, and exit with 128 plus the signal's number.
        """
        check_state(state)
        with group_for(state) as group, StopRequest() as stop:

            def end_step(step: int) -> None:
                if signal := max(group.share("asking whether to stop", stop.pending())):
                    self.save(step, state)
                    raise SystemExit(128 + signal)

            yield end_step
        stop.pass_on()

    def resume(self, state: MutableMapping[str, Any], *, strict: bool = True) -> int | None:
        """Load the newest sound checkpoint and return its step, or None if there is none. Every rank calls this.

        A damaged checkpoint is passed over with a warning. If all are damaged, or one does not fit `state`, or the
        store cannot be reached, this raises: starting afresh would in time prune them.
        """
        check_state(state)
        background.wait()
        with group_for(state) as group:
            steps: list[int] = on_first_rank(group, f"resuming from {self._root}", self.steps)
            problems = []
            for step in reversed(steps):
                try:
                    mismatch = load_with(group, self.path(step), state, strict)
                except DamagedError as error:
                    self._damaged.add(step)
                    problems.append(f"step {step}: {error}")
                    continue
                if problems:
                    warnings.warn(f"resumed from step {step}, past damaged {'; '.join(problems)}", stacklevel=2)
                if mismatch:
                    warnings.warn(f"resumed from step {step} in part: {mismatch}", stacklevel=2)
                return step
        if problems:
            raise DamagedError(f"every checkpoint in {self._root} is damaged. {'; '.join(problems)}")
        return None

    def _listing(self) -> dict[int, list[str]]:
        return {int(name.removeprefix("step-")): files for name, files in self._folder.subfolders(_STEP_NAME).items()}

    def _prune(self, saved: int, peers: Peers, job: Job) -> None:
        self._damaged.discard(saved)
        doing = f"pruning {self._root}"
        try:
            doomed = on_first_rank(peers, doing, lambda: self._doomed(saved, job.shared))
            # Manifests go first, on every disk, so that a kill leaves leftovers and never half a checkpoint.
            on_every_rank(peers, doing, lambda: self._delete(doomed if job.keeper else [], manifests=True))
            on_every_rank(peers, doing, lambda: self._delete(doomed if job.keeper else [], manifests=False))
        except CheckpointError as error:
            warnings.warn(f"step {saved} is saved, but older ones could not be pruned: {error}", stacklevel=1)

    def _doomed(self, saved: int, shared: bool) -> list[int]:
        """Leftovers, and all that is older than those kept. Later steps and damaged ones do not count as kept."""
        listing = self._listing()
        sound = sorted(step for step in listing.keys() - self._damaged if NAME in listing[step] and step <= saved)
        oldest_kept = sound[-self._keep :][0] if self._keep and sound else 0
        # Another group of ranks may be in the middle of a later step, or may begin one at any moment.
        for step in [step for step in listing if shared and step > saved and NAME not in listing[step]]:
            folder = self._folder.child(_name(step))
            if not (folder.is_link() or sharing.is_being_saved(folder) or folder.exists(NAME)):
                folder.delete(filter(is_ours, listing[step]))
                folder.remove_if_empty()
        others = [step for step in listing if step < saved or (step > saved and not shared)]
        return [step for step in others if step < oldest_kept or NAME not in listing[step]]

    def _delete(self, steps: list[int], *, manifests: bool) -> None:
        for step in steps:
            folder = self._folder.child(_name(step))
            if not folder.is_link():
                folder.delete([name for name in folder.names() if (name == NAME if manifests else is_ours(name))])
                folder.remove_if_empty()


def _name(step: int) -> str:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if number < 0 or isinstance(step, bool):
        raise UsageError(f"a step is a whole number, 0 or more, not {step!r}")
    return f"step-{number:08d}"
