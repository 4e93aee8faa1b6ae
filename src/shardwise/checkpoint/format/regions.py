"""Which elements of a tensor a rank or a file holds, and what two such sets share. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape


class Region(NamedTuple):
    """Elements `start` to `stop`, in row-major order, of `box`, or of the whole tensor if there is no box."""

    start: int
    stop: int
    box: Box | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    def to_json(self) -> dict[str, Any]:
        box = {"box": {"offsets": list(self.box.offsets), "sizes": list(self.box.sizes)}} if self.box else {}
        return {"start": self.start, "stop": self.stop, **box}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Region":
        box = Box(tuple(fields["box"]["offsets"]), tuple(fields["box"]["sizes"])) if "box" in fields else None
        return Region(fields["start"], fields["stop"], box)


class Window(NamedTuple):
    """Where some elements lie within a region's own flat data."""

    offset: int
    strides: Shape


class Overlap(NamedTuple):
    """A box of elements that two regions both hold."""

    sizes: Shape
    source: Window
    target: Window

    @property
    def span(self) -> int:
        """How many of the source's elements lie from the first shared one to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.source.strides, strict=True))


def region_in(shape: Sequence[int], box: Box, start: int = 0, stop: int | None = None) -> Region:
    """A range of `box`. A box of whole rows is itself a range of the tensor, and is given as one."""
    stop = math.prod(box.sizes) if stop is None else stop
    if box.sizes[1:] != tuple(shape[1:]):
        return Region(start, stop, box)
    before = box.offsets[0] * math.prod(shape[1:]) if shape else 0
    return Region(before + start, before + stop)


def overlaps(shape: Shape, source: Region, target: Region) -> Iterator[Overlap]:
    """Every element that both regions hold, once."""
    if source.box == target.box:
        start, stop = max(source.start, target.start), min(source.stop, target.stop)
        if start < stop:
            yield Overlap((stop - start,), Window(start - source.start, (1,)), Window(start - target.start, (1,)))
        return
    for one, other in product(_boxes(shape, source), _boxes(shape, target)):
        low = tuple(map(max, one.offsets, other.offsets))
        sizes = tuple(min(ends) - begin for begin, *ends in zip(low, _ends(one), _ends(other), strict=True))
        if min(sizes) > 0:
            yield Overlap(sizes, _window(shape, source, low), _window(shape, target, low))


def tiles(shape: Shape, regions: Iterable[Region]) -> bool:
    """Whether the regions hold each element exactly once, in boxes that form a grid."""
    by_box = defaultdict(list)
    for region in regions:
        by_box[region.box].append((region.start, region.stop))
    if by_box.keys() <= {None}:
        return _fills(by_box[None], math.prod(shape))
    ranges = {box: inside for box, inside in by_box.items() if box is not None}
    if None in by_box or not all(len(box.offsets) == len(box.sizes) == len(shape) for box in ranges):
        return False
    cuts = [{(box.offsets[dim], _ends(box)[dim]) for box in ranges} for dim in range(len(shape))]
    return (
        len(ranges) == math.prod(map(len, cuts))
        and all(map(_fills, cuts, shape))
        and all(_fills(inside, math.prod(box.sizes)) for box, inside in ranges.items())
    )


def _fills(ranges: Iterable[tuple[int, int]], length: int) -> bool:
    reached = 0
    for start, stop in sorted(ranges):
        if start != reached or stop <= start:
            return False
        reached = stop
    return reached == length


def _box(shape: Shape, region: Region) -> Box:
    return region.box or Box((0,) * len(shape), shape)


def _ends(box: Box) -> Shape:
    return tuple(offset + size for offset, size in zip(box.offsets, box.sizes, strict=True))


def _boxes(shape: Shape, region: Region) -> Iterator[Box]:
    return _cut(_box(shape, region), region.start, region.stop)


def _cut(box: Box, start: int, stop: int) -> Iterator[Box]:
    """A range of a box as boxes: the end of a row, whole rows, and the beginning of a row."""
    if start >= stop:
        return
    row = Box(box.offsets[1:], box.sizes[1:])
    length = math.prod(row.sizes)
    first, last = -(-start // length), stop // length
    if first < last:
        yield Box((box.offsets[0] + first, *row.offsets), (last - first, *row.sizes))
    for index in sorted({first - 1, last}):
        for part in _cut(row, max(start - index * length, 0), min(stop - index * length, length)):
            yield Box((box.offsets[0] + index, *part.offsets), (1, *part.sizes))


def _window(shape: Shape, region: Region, corner: Shape) -> Window:
    box = _box(shape, region)
    strides = tuple(math.prod(box.sizes[dim + 1 :]) for dim in range(len(shape)))
    position = sum((at - offset) * stride for at, offset, stride in zip(corner, box.offsets, strides, strict=True))
    return Window(position - region.start, strides)
