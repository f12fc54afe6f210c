"""The other tests' tools do catch what they are meant to."""

import pytest
import torch

from tests.kernels.compare import assert_close, assert_equal
from tests.kernels.inputs import NAN
from tests.kernels.poison import Poison


def test_unwritten_outputs_are_poisoned():
    with Poison():
        x = torch.empty(3, 4)
        assert all(t.isnan().all() for t in (x, torch.empty_like(x), x.new_empty(2, dtype=torch.bfloat16)))
        assert x.new_empty(1, dtype=torch.int32) > 2**30


def test_a_write_past_the_end_is_caught():
    with pytest.raises(AssertionError, match=r"float32 \[3\]"), Poison():
        torch.empty(3).as_strided((4,), (1,)).zero_()


@pytest.mark.parametrize("compare", [assert_close, assert_equal])
@pytest.mark.parametrize("wrong", [1.02, NAN])
def test_wrong_elements_are_located(compare, wrong):
    want = torch.ones(5, 100, dtype=torch.bfloat16)
    got = want.clone()
    got[3, 64:72] = wrong
    with pytest.raises(AssertionError, match=r"dim 0: 1 of 5, at 3\n  dim 1: 8 of 100, at 64-71"):
        compare(got, want)
