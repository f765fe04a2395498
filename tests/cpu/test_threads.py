import itertools
import os
import threading

import pytest

from emmy.cpu import threads


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)


@pytest.mark.parametrize("count", [0, 1, 3, 500])
def test_each_item_is_done_once(count):
    done = []
    threads.for_each(done.append, range(count))
    assert sorted(done) == list(range(count))


def test_every_core_takes_part_and_shares_no_further():
    all_there, seen = threading.Barrier(4, timeout=30), []

    def work(_):
        all_there.wait()
        seen.append(threads.free_cores())

    threads.for_each(work, range(4))
    assert seen == [1] * 4 and threads.free_cores() == 4


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_rest(failure):
    def work(item):
        if item == 20:
            raise failure

    with pytest.raises(failure):
        threads.for_each(work, itertools.count())
