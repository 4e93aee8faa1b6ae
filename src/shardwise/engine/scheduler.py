"""Gets weights and sends gradients for all the models of one group, by the fastest way that is open.

1. At its first need, a pass offers the schedule that it learned last time, and follows the schedule that the ranks agree on.
2. At a need that is not ahead on that schedule, it finishes the schedule, and from then on offers one step at a time.
3. When some rank cannot join an offer, it uses the fallback.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from shardwise import _torch
from shardwise.comm.control.tally import Offer
from shardwise.comm.group import RankGroup
from shardwise.comm.mesh import Mesh
from shardwise.comm.stream import Work
from shardwise.engine import calls
from shardwise.engine.bucket import Bucket, Slot
from shardwise.engine.executor import Executor
from shardwise.engine.passes import Pass, guess_backward, guess_forward
from shardwise.engine.sharding import Sharding
from shardwise.engine.unit import Gathered, Unit, UnitWeights
from shardwise.errors import ShardwiseError

_READS, _GRADIENTS = range(2)  # priorities of offers


class Scheduler:
    def __init__(self, group: RankGroup) -> None:
        self._group, self._named = group, group.fallback.named
        self._pass: Pass | None = None
        self._executor: Executor | None = None
        self._last: UnitWeights | None = None  # stays gathered until another unit is needed
        self._recorded: dict[int, None] = {}  # models that ran with gradients enabled since the last backward
        self._touched: dict[Bucket, None] = {}  # since the last delivery
        self._reducing: deque[tuple[Mesh, Work, torch.Tensor]] = deque()
        self._latest: dict[Mesh, Work] = {}
        # Until the next delivery: this rank may be ahead of others on the schedule, or a stream is reading host memory.
        self._waits_on_host = False
        # Autograd has a thread for each device, and a parameter's gradient may arrive on any of them.
        self._lock = threading.RLock()

    @classmethod
    def of(cls, group: RankGroup) -> "Scheduler":
        if not isinstance(group.barriers.engine, Scheduler):
            group.barriers.engine = cls(group)
        return group.barriers.engine

    @property
    def in_pass(self) -> bool:
        return self._pass is not None

    def unshard(self, weights: UnitWeights) -> Gathered:
        """The unit's whole weights. They stay pinned until the next need."""
        with self._lock:
            if (streams := weights.sharding.mesh.user_streams) is not None:
                streams.join()
            if not weights.pins:
                weights.pin(self._gather(weights))
                self._last = weights
            assert weights.whole is not None
            return weights.whole

    def _gather(self, weights: UnitWeights) -> Gathered:
        run = self._enter_pass(weights.unit)
        self.reshard_last()
        run.gathered(weights.name)
        if not run.backward and torch.is_grad_enabled():
            self._recorded[weights.sharding.name] = None
        at_hand = weights.whole is not None or weights.is_local
        whole = self._reach(run, weights, at_hand) or weights.whole
        if whole is None and at_hand:
            whole = weights.take_locally()
        if whole is None or not self._wait(weights.sharding.mesh, whole.work, f"gathering {weights.unit.label}"):
            weights.sharding.took_slow_path("mailbox", "weights were needed while other ranks were elsewhere")
            whole = weights.fetch()
        return whole

    def reshard_last(self) -> None:
        if (last := self._last) is not None:
            self._last = None
            last.unpin()

    def take(self, slot: Slot, gradient: torch.Tensor) -> None:
        """Stage a gradient, and reduce its bucket if that is now complete."""
        bucket = slot.bucket
        with self._lock:
            if (streams := bucket.sharding.mesh.user_streams) is not None:
                streams.join()
            run = self._enter_pass(bucket.unit) if _torch.in_backward() else None
            if bucket.unsharded_grad is None:
                self._touched[bucket] = None
                self._retire_reductions(keep=1)
            bucket.stage(slot, gradient)
            if run is not None and run.got_gradient(slot) and not bucket.sharding.holds_gradients:
                self._reach(run, bucket, at_hand=False)

    def serve(self, offer: Offer) -> None:
        self._play(offer).finish()

    def settle(self, exiting: bool) -> dict[str, str]:
        calls.unwind_abandoned()
        self._finish_schedule()
        self.reshard_last()
        if exiting:
            return {}
        used = [bucket for bucket in self._touched if bucket.used and bucket.sharding.in_use]
        self._send([bucket for bucket in used if bucket.unsharded_grad is not None], "sending gradients")
        return {str(bucket.name): f"{bucket.used:x}" for bucket in used}

    def deliver(self, used: dict[str, str]) -> None:
        for mesh, work in self._latest.items():
            with _span("wait", "reductions"):
                mesh.wait(work, "finishing the reduction of gradients", on_host=self._waits_on_host)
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
        self._group.watchdog.check()
        # Forward inside optimizer.step() is a read like any other, so the step's write ends here.
        if self._group.barriers.region is not None:
            self._group.barriers.end_write()
        self.reshard_last()
        sharding = unit.sharding
        key: Hashable
        if _torch.in_backward():
            key = tuple(self._recorded)
            self._recorded.clear()
            if key not in sharding.schedules:
                others = [self._named[name] for name in reversed(key) if name != sharding.name and name in self._named]
                sharding.schedules[key] = guess_backward([sharding, *others])
            self._pass = Pass(sharding, key, backward=True)
            _torch.after_backward(_EndOfBackward(self._end_pass, self._abandon_pass))
        elif calls.current.stack:
            entry = calls.current.stack[0]
            if entry.key not in sharding.schedules:
                sharding.schedules[entry.key] = guess_forward(entry, unit)
            self._pass = Pass(sharding, entry.key, backward=False)
            entry.cleanups.insert(0, self._end_pass)
        else:  # A weight is read from outside any module.
            sharding.schedules[None] = []
            return Pass(sharding, None, backward=False)
        return self._pass

    def _end_pass(self) -> None:
        if (run := self._pass) is not None:
            self._abandon_pass()
            run.learn(self._named)
            self._send(run.incomplete(), run.doing)

    def _abandon_pass(self) -> None:
        self._pass = None
        self.reshard_last()
        self._finish_schedule()

    def _reach(self, run: Pass, thing: UnitWeights | Bucket, at_hand: bool) -> Gathered | None:
        """Move along the schedule to `thing`'s step. Without a schedule, gathers return None and reductions are pushed."""
        if not run.offered and thing.name in run.schedule:
            run.offered = True
            self._offer(self._encode(run.schedule[run.schedule.index(thing.name) :]), run.sharding, run.doing)
        if self._executor is not None and (position := self._executor.find(thing.name, at_hand)) is not None:
            self._waits_on_host |= self._executor.skips_steps(position)
            return self._executor.advance(position)
        if at_hand:
            return None
        if self._executor is not None:
            thing.sharding.traffic["tape misses"] += 1
            self._finish_schedule()
        run.offered = True
        # Buckets with unused parameters never complete, and must not pile up.
        waiting = [bucket for bucket in run.incomplete() if bucket.unit is not thing.unit]
        if isinstance(thing, UnitWeights):
            return self._send(waiting, run.doing, thing)
        return self._send([*waiting, thing], run.doing)

    def _send(self, buckets: list[Bucket], doing: str, weights: UnitWeights | None = None) -> Gathered | None:
        """Offer a short schedule of these steps, and run it to its end."""
        things: list[Bucket | UnitWeights] = [*buckets, weights] if weights else [*buckets]
        if not things:
            return None
        self._offer([thing.name for thing in things], things[0].sharding, doing)
        whole = None
        if (executor := self._executor) is None:
            for bucket in buckets:
                bucket.sharding.took_slow_path("mailbox", "gradients were sent while other ranks were elsewhere")
                bucket.push()
        elif weights is not None and (position := executor.find(weights.name, False)) is not None:
            whole = executor.advance(position)
        self._finish_schedule()
        return whole

    def _offer(self, steps: list[int], sharding: Sharding, doing: str) -> None:
        if any(step > 0 for step in steps):
            reduces = any(isinstance(self._named.get(step), Bucket) for step in steps)
            offer: Offer = {
                "priority": _GRADIENTS if reduces else _READS,
                "steps": steps,
                "prefetch": sharding.settings.prefetch,
            }
            if (agreed := self._group.barriers.offer(offer, doing)) is not None:
                self._executor = self._play(agreed)

    def _encode(self, names: list[int]) -> list[int]:
        """Leave out what this rank does not need now, and turn gathers of weights that it has into marks."""
        steps: list[int] = []
        staying: set[int] = set()
        for name in names:
            thing = self._named.get(name)
            if thing is None or not thing.sharding.in_use:
                continue
            if isinstance(thing, UnitWeights):
                at_hand = thing.is_local or (thing.stays and (thing.whole is not None or name in staying))
                steps.append(-name if at_hand else name)
                staying.add(name)
            elif not thing.sharding.holds_gradients and thing.has_trainable():
                steps.append(name)
        return steps

    def _play(self, offer: Offer) -> Executor:
        return Executor(offer, self._named, self._launch_gather, self._launch_reduction)

    def _finish_schedule(self) -> None:
        if (executor := self._executor) is not None:
            self._executor = None
            executor.finish()

    def _launch_gather(self, weights: UnitWeights) -> Gathered:
        with _span("gather", weights.unit.label):
            whole = weights.launch()
        self._latest[weights.sharding.mesh] = whole.work
        self._waits_on_host |= weights.sharding.settings.host_memory is not None
        return whole

    def _launch_reduction(self, bucket: Bucket) -> None:
        with _span("reduce", bucket.unit.label):
            work, unsharded_grad = bucket.reduce()
        mesh = bucket.sharding.mesh
        self._touched[bucket] = None
        self._latest[mesh] = work
        if unsharded_grad is not None:
            self._reducing.append((mesh, work, unsharded_grad))

    def _retire_reductions(self, keep: int) -> None:
        """Wait for old reductions, whose buffers can then be used again."""
        while len(self._reducing) > keep:
            mesh, work, _ = self._reducing[0]
            if not self._wait(mesh, work, "reducing gradients"):
                return
            self._reducing.popleft()

    def _wait(self, mesh: Mesh, work: Work, doing: str) -> bool:
        """False if a rank that is behind on the schedule waits in a collective of the user's, which this one must reach."""
        with _span("wait", doing):
            return mesh.wait(work, doing, lambda _: self._group.watchdog.others_are_away(), on_host=self._waits_on_host)


class _EndOfBackward:
    """Autograd calls this after backward, or drops it if backward raises. Other ranks need the schedule either way."""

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
