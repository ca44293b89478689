import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxlayers.data.order.permutation import apportion, make_key, permutation, random_bits


def test_random_bits_are_splitmix64():
    # The first outputs of the reference implementation for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert random_bits(1234567, 0, 3).tolist() == expected
    assert random_bits(1234567, 1, 3).tolist() == expected[1:]


@given(st.integers(0, 2**64 - 1), st.integers(0, 50) | st.integers(4000, 20_000), st.data())
def test_is_a_permutation_and_any_part_can_be_had_alone(key, size, data):
    whole = permutation(key, size)
    np.testing.assert_array_equal(np.sort(whole), np.arange(size))
    start = data.draw(st.integers(0, size))
    np.testing.assert_array_equal(permutation(key, size, start, start + 9), whole[start:][:9])


def test_every_order_of_a_few_rows_is_as_likely():
    counts = Counter(tuple(permutation(make_key(seed), 4)) for seed in range(2400))
    assert counts.keys() == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [4097, 60_000, 10**9])
@pytest.mark.parametrize("lag", [1, 65, 245])
def test_nearby_positions_get_unrelated_rows(size, lag):
    rows = np.stack([permutation(make_key(seed), size, 0, 2000) for seed in range(10)])
    pairs = rows[:, :-lag] * 16 // size * 16 + rows[:, lag:] * 16 // size
    gaps = (rows[:, lag:] - rows[:, :-lag]) % size % 16
    for values in (pairs, gaps):
        assert stats.chisquare(np.bincount(values.ravel())).pvalue > 1e-4


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6))
def test_shares_add_up_and_never_shrink(sizes):
    shares = np.array([apportion(count, sizes) for count in range(sum(sizes) + 1)])
    assert shares.sum(axis=1).tolist() == list(range(sum(sizes) + 1))
    assert (np.diff(shares, axis=0) >= 0).all()
    assert shares[-1].tolist() == sizes
