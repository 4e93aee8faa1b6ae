"""One rank's range of a tensor, and the ways to get the rest of it."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch

from shardwise.comm.control.fallback import Answer
from shardwise.comm.mesh import Mesh
from shardwise.layout import Placement

if TYPE_CHECKING:
    from shardwise.comm.control.refcount import Reference


class BaseSharding:
    """What the tensors of one sharded model have in common."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.group = mesh.group
        self.barriers = mesh.group.barriers
        self.slow_paths: Counter[tuple[str, str]] = Counter()
        self.last_read = -1  # the position of the parameter whose gradient was last read
        # Kept past its optimizer's death, for a rank that is still saving it. By the optimizer's id.
        self.optimizer_state: dict[int, tuple[Any, list[Shard]]] = {}
        self.keep_state: Callable[[torch.Tensor], torch.Tensor] | None = None  # moves it to where it is offloaded

    def took_slow_path(self, kind: Literal["gather", "mailbox"], cause: str) -> None:
        self.slow_paths[kind, cause] += 1


class Slot(Protocol):
    """A weight's place in the engine."""

    order: int
    local: torch.Tensor

    def read(self) -> torch.Tensor:
        """The whole weight, flat. It may be a view of a buffer that others read too."""

    def computes_in(self) -> torch.dtype: ...

    def before_edit(self) -> None: ...

    def contribute(self, gradient: torch.Tensor) -> None:
        """Add this rank's whole gradient to what will be averaged."""

    def change_dtype(self, dtype: torch.dtype) -> None: ...

    def duplicate(self, memo: dict[int, Any]) -> "tuple[Shard, Reference]": ...

    def belongs_to(self, parameter: Any) -> None: ...


class Shard:
    """Made by every rank in the same order, so that its `name` means the same tensor everywhere."""

    __slots__ = ("__weakref__", "is_gradient", "label", "local", "name", "placement", "sharding", "slot")

    def __init__(
        self,
        sharding: BaseSharding,
        placement: Placement,
        local: torch.Tensor,
        label: str,
        slot: Slot | None = None,
        is_gradient: bool = False,
    ) -> None:
        self.sharding, self.placement, self.local, self.label = sharding, placement, local, label
        self.slot, self.is_gradient = slot, is_gradient
        self.name = sharding.group.fallback.register(self)

    @property
    def span(self) -> tuple[int, int]:
        return self.placement.span(self.sharding.mesh.index)

    def like(self, local: torch.Tensor) -> "Shard":
        """A new shard with the same range."""
        label = self.label if self.label.startswith("a tensor") else f"a tensor made from {self.label}"
        return Shard(self.sharding, self.placement, local, label)

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        start, stop = self.span
        return whole.reshape(-1)[start:stop]

    def before_edit(self) -> None:
        if self.slot is not None:
            self.slot.before_edit()

    def read(self, cause: str | None = None, *, alone: bool = False) -> torch.Tensor:
        """The whole tensor, flat, not to be written. `cause` names an operation that had no better way."""
        barriers = self.sharding.barriers
        doing = f"gathering {self.label}"
        if (region := barriers.region) is not None:
            # An optimizer that works on whole matrices uses each one several times in a row.
            if region.gathered is None or region.gathered[0] is not self:
                barriers.confirm(doing, str(self.name))
                region.gathered = self, self._gather(doing, cause and f"{cause}, while {region.doing}")
            return region.gathered[1]
        if self.slot is not None:
            return self.slot.read()
        if not alone:
            with barriers.attempt(doing, str(self.name)) as together:
                if together:
                    return self._gather(doing, cause)
        if self.is_gradient and self.sharding.group.watchdog.fresh_gradients:
            barriers.sync_gradients()
        return self._fetch(doing)

    def answer(self, attachment: torch.Tensor | None) -> Answer:
        return Answer(self.local, self.sharding.mesh.comm_stream)

    def _gather(self, doing: str, cause: str | None) -> torch.Tensor:
        mesh = self.sharding.mesh
        if mesh.shards == 1:
            return self.local
        if cause is not None:
            self.sharding.took_slow_path("gather", cause)
        whole = self.local.new_empty(self.placement.numel, device=mesh.device)
        self.own_part(whole).copy_(self.local)
        spans = [self.placement.span(rank) for rank in range(mesh.shards)]
        mesh.run(lambda: mesh.across_shards.gather_spans(whole, spans), doing)
        return whole.to(self.local.device)

    def _fetch(self, doing: str) -> torch.Tensor:
        mesh = self.sharding.mesh
        if mesh.shards == 1:
            return self.local
        self.sharding.took_slow_path("mailbox", "one rank read a gradient or optimizer state alone")
        return fetch(mesh, self.name, self.local, doing)


def fetch(mesh: Mesh, name: int, local: torch.Tensor, doing: str) -> torch.Tensor:
    """Join `local` with what the other shards of this copy hold under `name`, through the fallback, in its dtype."""
    me = mesh.group.rank
    answers = mesh.group.fallback.ask(name, {peer: None for peer in mesh.row if peer != me}, doing, local.dtype)
    parts = {peer: data.view(local.dtype).to(local.device) for peer, data in answers.items()} | {me: local}
    return torch.cat([parts[peer] for peer in sorted(parts)])
