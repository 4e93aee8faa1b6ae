from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.layout import FlatLayout


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 99), max_size=6), st.sampled_from([1, 2, 4, 8]), st.integers(1, 9))
def test_every_element_has_one_owner_and_one_place(numels, itemsize, ranks):
    layout = FlatLayout.of(numels, itemsize, ranks)
    flat = range(layout.numel)
    taken = []
    for placement in layout.placements:
        assert placement.offset * min(itemsize, 2) % 16 == 0
        assert [i for rank in range(ranks) for i in range(*placement.span(rank))] == list(range(placement.numel))
        slices = [flat[rank * layout.chunk :][: layout.chunk][placement.within_slice(rank)] for rank in range(ranks)]
        places = [place for piece in slices for place in piece]
        assert places == list(range(placement.offset, placement.offset + placement.numel))
        taken += places
    assert len(set(taken)) == len(taken)
