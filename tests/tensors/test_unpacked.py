"""What is unpacked whole lasts for one pass over its tensor."""

import weakref

import pytest

from ckptbuild.tensors.tensor import Unpacked


def test_each_pass_unpacks_once_and_then_lets_go():
    made = []

    def unpack():
        made.append(weakref.ref(whole := {"any content"}))
        return whole

    unpacked = Unpacked(10)
    for passes in (1, 2):
        for count, kept in ((4, True), (4, True), (2, False)):
            assert unpacked.for_reading(count, unpack) == {"any content"}
            assert len(made) == passes
            assert (made[-1]() is not None) == kept


def test_a_failure_to_unpack_is_met_again_by_the_next_reader():
    unpacked = Unpacked(10)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            unpacked.for_reading(4, lambda: 1 / 0)
