"""Gets weights and sends gradients for all the models of one team, by the fastest way that is open.

1. At its first need, a pass offers the tape that it learned last time, and follows the tape that the ranks agree on.
2. At a need that is not ahead on that tape, it finishes the tape, and from then on offers one step at a time.
3. When some rank cannot join an offer, it uses the mailbox.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from shardwise import _torch
from shardwise.comm.grid import Grid
from shardwise.comm.lane import Ticket
from shardwise.comm.tally import Offer
from shardwise.comm.team import Team
from shardwise.engine import calls
from shardwise.engine.bucket import Bucket, Slot
from shardwise.engine.passes import Pass, guess_backward, guess_forward
from shardwise.engine.playback import Playback
from shardwise.engine.sharding import Sharding
from shardwise.engine.unit import Gathering, Unit, Whole
from shardwise.errors import ShardwiseError

_READS, _GRADIENTS = range(2)  # priorities of offers


class Runner:
    def __init__(self, team: Team) -> None:
        self._team, self._named = team, team.mailbox.named
        self._pass: Pass | None = None
        self._playback: Playback | None = None
        self._last: Gathering | None = None  # stays gathered until another unit is needed
        self._recorded: dict[int, None] = {}  # models that ran with gradients enabled since the last backward
        self._touched: dict[Bucket, None] = {}  # since the last delivery
        self._reducing: deque[tuple[Grid, Ticket, torch.Tensor]] = deque()
        self._latest: dict[Grid, Ticket] = {}
        # Until the next delivery: this rank may be ahead of others on the tape, or a stream is reading host memory.
        self._waits_on_host = False
        # Autograd has a thread for each device, and a parameter's gradient may arrive on any of them.
        self._lock = threading.RLock()

    @classmethod
    def of(cls, team: Team) -> "Runner":
        if not isinstance(team.meetings.engine, Runner):
            team.meetings.engine = cls(team)
        return team.meetings.engine

    @property
    def in_pass(self) -> bool:
        return self._pass is not None

    def need(self, gathering: Gathering) -> Whole:
        """The unit's whole weights. They stay pinned until the next need."""
        with self._lock:
            if (streams := gathering.sharding.grid.user_streams) is not None:
                streams.join()
            if not gathering.pins:
                gathering.pin(self._gather(gathering))
                self._last = gathering
            assert gathering.whole is not None
            return gathering.whole

    def _gather(self, gathering: Gathering) -> Whole:
        run = self._enter_pass(gathering.unit)
        self.let_go()
        run.gathered(gathering.name)
        if not run.backward and torch.is_grad_enabled():
            self._recorded[gathering.sharding.name] = None
        at_hand = gathering.whole is not None or gathering.is_local
        whole = self._reach(run, gathering, at_hand) or gathering.whole
        if whole is None and at_hand:
            whole = gathering.take_locally()
        if whole is None or not self._wait(gathering.sharding.grid, whole.ticket, f"gathering {gathering.unit.label}"):
            gathering.sharding.took_slow_path("mailbox", "weights were needed while other ranks were elsewhere")
            whole = gathering.fetch()
        return whole

    def let_go(self) -> None:
        if (last := self._last) is not None:
            self._last = None
            last.unpin()

    def take(self, slot: Slot, gradient: torch.Tensor) -> None:
        """Stage a gradient, and reduce its bucket if that is now complete."""
        bucket = slot.bucket
        with self._lock:
            if (streams := bucket.sharding.grid.user_streams) is not None:
                streams.join()
            run = self._enter_pass(bucket.unit) if _torch.in_backward() else None
            if bucket.staged is None:
                self._touched[bucket] = None
                self._retire_reductions(keep=1)
            bucket.stage(slot, gradient)
            if run is not None and run.got_gradient(slot) and not bucket.sharding.holds_gradients:
                self._reach(run, bucket, at_hand=False)

    def serve(self, offer: Offer) -> None:
        self._play(offer).finish()

    def settle(self, exiting: bool) -> dict[str, str]:
        calls.unwind_abandoned()
        self._stop_playback()
        self.let_go()
        if exiting:
            return {}
        used = [bucket for bucket in self._touched if bucket.used and bucket.sharding.in_use]
        self._send([bucket for bucket in used if bucket.staged is not None], "sending gradients")
        return {str(bucket.name): f"{bucket.used:x}" for bucket in used}

    def deliver(self, used: dict[str, str]) -> None:
        for grid, ticket in self._latest.items():
            with _span("wait", "reductions"):
                grid.wait(ticket, "finishing the reduction of gradients", on_host=self._waits_on_host)
        self._waits_on_host = False
        self._latest.clear()
        self._reducing.clear()
        masks = {int(name): int(mask, 16) for name, mask in used.items()}
        with torch.inference_mode(False), torch.no_grad():
            for name in sorted({*masks, *(bucket.name for bucket in self._touched)}):
                if (bucket := self._named.get(name)) is not None:
                    bucket.deliver(masks.get(name, 0))
        for transport in {bucket.sharding.transport for bucket in self._touched if bucket.slots}:
            transport.shrink_pools()
        self._touched.clear()

    def _enter_pass(self, unit: Unit) -> Pass:
        if self._pass is not None:
            return self._pass
        self._team.watch.check()
        # Forward inside optimizer.step() is a read like any other, so the step's write ends here.
        if self._team.meetings.section is not None:
            self._team.meetings.end_write()
        self.let_go()
        sharding = unit.sharding
        key: Hashable
        if _torch.in_backward():
            key = tuple(self._recorded)
            self._recorded.clear()
            if key not in sharding.tapes:
                others = [self._named[name] for name in reversed(key) if name != sharding.name and name in self._named]
                sharding.tapes[key] = guess_backward([sharding, *others])
            self._pass = Pass(sharding, key, backward=True)
            _torch.after_backward(_EndOfBackward(self._end_pass, self._abandon_pass))
        elif calls.current.stack:
            entry = calls.current.stack[0]
            if entry.key not in sharding.tapes:
                sharding.tapes[entry.key] = guess_forward(entry, unit)
            self._pass = Pass(sharding, entry.key, backward=False)
            entry.cleanups.insert(0, self._end_pass)
        else:  # A weight is read from outside any module.
            sharding.tapes[None] = []
            return Pass(sharding, None, backward=False)
        return self._pass

    def _end_pass(self) -> None:
        if (run := self._pass) is not None:
            self._abandon_pass()
            run.learn(self._named)
            self._send(run.incomplete(), run.doing)

    def _abandon_pass(self) -> None:
        self._pass = None
        self.let_go()
        self._stop_playback()

    def _reach(self, run: Pass, thing: Gathering | Bucket, at_hand: bool) -> Whole | None:
        """Move along the tape to `thing`'s step. Without a tape, gathers return None and reductions are pushed."""
        if not run.offered and thing.name in run.tape:
            run.offered = True
            self._offer(self._encode(run.tape[run.tape.index(thing.name) :]), run.sharding, run.doing)
        if self._playback is not None and (position := self._playback.find(thing.name, at_hand)) is not None:
            self._waits_on_host |= self._playback.skips_steps(position)
            return self._playback.advance(position)
        if at_hand:
            return None
        if self._playback is not None:
            thing.sharding.traffic["tape misses"] += 1
            self._stop_playback()
        run.offered = True
        # Buckets with unused parameters never complete, and must not pile up.
        waiting = [bucket for bucket in run.incomplete() if bucket.unit is not thing.unit]
        if isinstance(thing, Gathering):
            return self._send(waiting, run.doing, thing)
        return self._send([*waiting, thing], run.doing)

    def _send(self, buckets: list[Bucket], doing: str, gathering: Gathering | None = None) -> Whole | None:
        """Offer a short tape of these steps, and run it to its end."""
        things: list[Bucket | Gathering] = [*buckets, gathering] if gathering else [*buckets]
        if not things:
            return None
        self._offer([thing.name for thing in things], things[0].sharding, doing)
        whole = None
        if (playback := self._playback) is None:
            for bucket in buckets:
                bucket.sharding.took_slow_path("mailbox", "gradients were sent while other ranks were elsewhere")
                bucket.push()
        elif gathering is not None and (position := playback.find(gathering.name, False)) is not None:
            whole = playback.advance(position)
        self._stop_playback()
        return whole

    def _offer(self, steps: list[int], sharding: Sharding, doing: str) -> None:
        if any(step > 0 for step in steps):
            reduces = any(isinstance(self._named.get(step), Bucket) for step in steps)
            offer: Offer = {
                "priority": _GRADIENTS if reduces else _READS,
                "steps": steps,
                "prefetch": sharding.settings.prefetch,
            }
            if (agreed := self._team.meetings.offer(offer, doing)) is not None:
                self._playback = self._play(agreed)

    def _encode(self, names: list[int]) -> list[int]:
        """Leave out what this rank does not need now, and turn gathers of weights that it has into marks."""
        steps: list[int] = []
        staying: set[int] = set()
        for name in names:
            thing = self._named.get(name)
            if thing is None or not thing.sharding.in_use:
                continue
            if isinstance(thing, Gathering):
                at_hand = thing.is_local or (thing.stays and (thing.whole is not None or name in staying))
                steps.append(-name if at_hand else name)
                staying.add(name)
            elif not thing.sharding.holds_gradients and thing.has_trainable():
                steps.append(name)
        return steps

    def _play(self, offer: Offer) -> Playback:
        return Playback(offer, self._named, self._launch_gather, self._launch_reduction)

    def _stop_playback(self) -> None:
        if (playback := self._playback) is not None:
            self._playback = None
            playback.finish()

    def _launch_gather(self, gathering: Gathering) -> Whole:
        with _span("gather", gathering.unit.label):
            whole = gathering.launch()
        self._latest[gathering.sharding.grid] = whole.ticket
        self._waits_on_host |= gathering.sharding.settings.host_memory is not None
        return whole

    def _launch_reduction(self, bucket: Bucket) -> None:
        with _span("reduce", bucket.unit.label):
            ticket, staged = bucket.reduce()
        grid = bucket.sharding.grid
        self._touched[bucket] = None
        self._latest[grid] = ticket
        if staged is not None:
            self._reducing.append((grid, ticket, staged))

    def _retire_reductions(self, keep: int) -> None:
        """Wait for old reductions, whose buffers can then be used again."""
        while len(self._reducing) > keep:
            grid, ticket, _ = self._reducing[0]
            if not self._wait(grid, ticket, "reducing gradients"):
                return
            self._reducing.popleft()

    def _wait(self, grid: Grid, ticket: Ticket, doing: str) -> bool:
        """False if a rank that is behind on the tape waits in a collective of the user's, which this one must reach."""
        with _span("wait", doing):
            return grid.wait(ticket, doing, lambda _: self._team.watch.others_are_away(), on_host=self._waits_on_host)


class _EndOfBackward:
    """Autograd calls this after backward, or drops it if backward raises. Other ranks need the tape either way."""

    def __init__(self, on_success: Callable[[], None], on_failure: Callable[[], None]) -> None:
        self._on_success = on_success
        self._on_failure: Callable[[], None] | None = on_failure

    @_torch.skipped_by_compiler
    def __call__(self) -> None:
        self._on_failure = None
        self._on_success()

    def __del__(self) -> None:
        if self._on_failure is not None:
            with suppress(ShardwiseError):
                self._on_failure()


def _span(verb: str, what: str) -> AbstractContextManager[object]:
    return torch.profiler.record_function(f"shardwise.{verb} {what}") if _torch.profiler_is_on() else nullcontext()
