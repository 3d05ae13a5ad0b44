import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpsearch import Mean
from hpsearch.study.values import REDUCTIONS, NoNumberError, Vote, reduce, vote, votes


@pytest.mark.parametrize(
    "value",
    [2, 2.0, np.float16(2), np.array(2), np.array([[2.0]]), torch.tensor([2.0], requires_grad=True), Mean(2)],
    ids=repr,
)
def test_what_counts_as_a_number(value):
    assert votes(value, 1) == [Vote(2.0, 1.0)]


@pytest.mark.parametrize(
    "value",
    [
        "2",
        b"2",
        {},
        2j,
        np.array(2j),
        np.ones((2, 2)),
        torch.ones(0),
        10**400,
        Mean(1, -1),
        Mean(1, math.nan),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_does_not(value):
    with pytest.raises(NoNumberError):
        vote(value)


def test_several_objectives_in_a_tensor():
    assert votes(torch.tensor([1, 2], dtype=torch.bfloat16), 2) == [Vote(1, 1), Vote(2, 1)]


@pytest.mark.parametrize("how", REDUCTIONS)
def test_nan_is_never_reduced_away(how):
    assert math.isnan(reduce([Vote(1, 1), Vote(math.nan, 1e-9), Vote(0, 1)], how))
    assert reduce([None, None], how) is None


def test_equal_values_average_to_themselves():
    assert reduce([Vote(0.1, 1)] * 3, "mean") == 0.1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1e6), st.integers(1, 10**6)), min_size=1, max_size=8))
def test_the_mean_is_that_of_all_samples(pairs):
    exact = sum(Fraction(value) * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
    assert reduce([Vote(*pair) for pair in pairs], "mean") == pytest.approx(float(exact), rel=1e-14)
