"""What the simulator counts, and how it shows that."""

import pytest
from sim.thread_programs import Kernel, numbered

from emmy.cpu.sim import Counts, launch


@pytest.mark.parametrize(
    ("size", "stride", "conflicts"),
    [
        (4, 4, 0),
        (4, 0, 0),
        (2, 2, 0),
        (4, 8, 1),
        (4, 128, 31),
        (4, 132, 0),
        (8, 8, 0),
        (8, 16, 2),
        (16, 16, 0),
        (16, 128, 28),
    ],
)
def test_bank_conflicts(size, stride, conflicts):
    k = Kernel(64, shared=16384)
    k.store(k.at(k.base, k.tid, stride), *[0] * -(-size // 4), size=size)
    assert k.run().total.bank_conflicts == 2 * conflicts


def test_the_table_has_a_row_for_each_line():
    k = Kernel(blocks=10)
    words = k.load(k.at(k.pointer(numbered(128)), k.tid, 16), 16)
    k.store(k.at(k.base, k.tid, 8), words[0])
    report = k.run()
    assert list(report.lines.values()) == [Counts(global_read=5120), Counts(shared_written=1280, bank_conflicts=10)]
    heading, load, store, total = str(report).splitlines()
    assert heading.startswith("line") and "5,120" in load and load.endswith("k.tid, 16), 16)")
    assert store.split()[1:7] == ["-", "-", "-", "1,280", "10", "-"]
    assert total.split() == ["total", "5,120", "-", "-", "1,280", "10", "-"]


def test_an_empty_grid_counts_nothing():
    assert Kernel(blocks=0).run().total == Counts()


def test_only_a_long_run_shows_progress(monkeypatch, capsys):
    Kernel(blocks=3).run()
    assert not capsys.readouterr().err
    monkeypatch.setattr(launch, "PROGRESS_SECONDS", 0)
    Kernel(blocks=3).run()
    assert "block 2 of 3" in capsys.readouterr().err
