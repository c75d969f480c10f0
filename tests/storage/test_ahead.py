import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.storage.ahead import prefetched


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(0, 20))
def test_answers_come_in_order_and_those_ahead_fit_in_the_room(sizes, room):
    started = set()

    def fetch(number):
        started.add(number)
        return number

    answers = []
    for number in prefetched(fetch, range(len(sizes)), sizes, room):
        answers.append(number)
        held = [sizes[own] for own in started.copy() if own >= number]
        assert len(held) == 1 or sum(held) <= room
    assert answers == list(range(len(sizes)))


def test_requests_run_side_by_side_and_a_failure_comes_in_its_turn():
    together = threading.Barrier(3, timeout=60)

    def fetch(number):
        together.wait()
        return 6 // (2 - number)

    answers = prefetched(fetch, range(3), [1] * 3, 3)
    assert [next(answers), next(answers)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(answers)
