"""Any layout loads into any other: checked against indexing the whole tensor."""

import math
import tempfile
from itertools import pairwise, product
from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.checkpoint.format import tensorfile
from shardwise.checkpoint.format.manifest import NAME, Manifest, TensorRecord
from shardwise.checkpoint.format.reader import Reader
from shardwise.checkpoint.format.regions import Box, Region, region_in, tiles
from shardwise.checkpoint.storage import open_folder


def cuts(draw, length):
    inner = draw(st.sets(st.integers(0, length), max_size=2))
    return list(pairwise(sorted({0, length, *inner})))


def layout(draw, shape):
    """A grid of boxes, each cut into ranges: tensor parallelism with sharding inside it."""
    regions = []
    for sides in product(*(cuts(draw, size) if draw(st.booleans()) else [(0, size)] for size in shape)):
        box = Box(tuple(low for low, _ in sides), tuple(high - low for low, high in sides))
        regions += [region_in(shape, box, *span) for span in cuts(draw, math.prod(box.sizes))]
    return regions


@st.composite
def layouts(draw):
    shape = tuple(draw(st.lists(st.integers(1, 6), max_size=4)))
    return shape, layout(draw, shape), layout(draw, shape)


def elements(tensor, region):
    if region.box is not None:
        tensor = tensor[tuple(slice(at, at + size) for at, size in zip(*region.box, strict=True))]
    return tensor.flatten()[region.start : region.stop]


@settings(max_examples=120, derandomize=True, deadline=None)
@given(layouts(), st.sampled_from([torch.int16, torch.float64]), st.booleans())
def test_random_layouts(case, dtype, hold):
    shape, saved, wanted = case
    tensor = torch.arange(math.prod(shape)).to(dtype).view(shape)
    tiny_blocks = patch.multiple(tensorfile, _SMALLEST_BLOCK=12, _LARGEST_BLOCK=12)
    with tempfile.TemporaryDirectory() as path, tiny_blocks, patch("os.fsync"):
        manifest = Manifest(2, "", [], {"t": TensorRecord(dtype, shape)}, {"t": {"$tensor": "t"}}, {}, [])
        for index in range(2):
            payloads = [tensorfile.Payload("t", dtype, shape, r, elements(tensor, r).clone) for r in saved[index::2]]
            file, pieces = tensorfile.write_pieces(open_folder(path), f"{index}.safetensors", index, payloads)
            manifest.files.append(file)
            manifest.tensors["t"].pieces += [piece for _, piece in pieces]
        open_folder(path).write(NAME, manifest.to_bytes())
        with Reader(path) as reader:
            if hold:  # What `blocks` names must be all that the reads need.
                reader.verify([block for region in wanted[::2] for block in reader.blocks("t", region)], hold=True)
                reader.fetch, wanted = None, wanted[::2]
            for region in wanted:
                assert torch.equal(reader.read_region("t", region), elements(tensor, region))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(layouts(), st.randoms(use_true_random=False))
def test_a_gap_or_an_overlap_is_no_tiling(case, chance):
    shape, regions, _ = case
    one = regions.pop(chance.randrange(len(regions)))
    assert tiles(shape, [*regions, one])
    assert not tiles(shape, regions)
    assert not tiles(shape, [*regions, one, one])
    assert not tiles(shape, [*regions, Region(one.start + 1, one.stop + 1, one.box)])
