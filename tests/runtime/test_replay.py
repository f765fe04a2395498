"""A replay must hand the driver exactly what its function would have, for any addresses."""

import functools

import numpy as np
import pytest

import emmy
from emmy import passes
from emmy.runtime.arrays import foreign


def add_scaled(x, y, out, gain):
    for span in emmy.grid(out.shape[0], tile=64):
        out[span] = x[span] + y[span] * gain


def steps(add, x, y, out, gain):
    first, second = emmy.empty((96,), like=x), emmy.view(emmy.empty((96,), like=x))
    add(x, y[8:], first, gain)
    add(first, first, second[16:], 3)
    add(second[16:], x, out, 1)


@pytest.fixture
def rig(fake, monkeypatch):
    """The function replayed and as it is, the times that its Python ran, and a maker of arrays."""
    monkeypatch.setattr(foreign.Foreign, "empty", lambda _, shape, dtype, device: array(shape, dtype.carrier))
    runs, direct = [], functools.partial(steps, emmy.kernel(add_scaled))

    def array(shape=(96,), dtype=np.float16, at=None):
        return emmy.view(fake.array(shape, dtype, at=at))

    def counted(*arguments):
        runs.append(True)
        direct(*arguments)

    return emmy.replayed(counted, after=0), direct, runs, array


def launched(fake, function, *arguments):
    """Each launch's code and numbers. An address in a temporary becomes its order of appearance."""
    start, known = len(fake.launches), set(fake.memory)
    function(*arguments)
    fresh = [(address, address + fake.memory[address].size) for address in set(fake.memory) - known]
    names = {}

    def plain(number):
        is_temporary = any(low <= number < high for low, high in fresh)
        return ("temporary", names.setdefault(number, len(names))) if is_temporary else number

    return [(launch.ptx, launch.grid, [*map(plain, launch.numbers)]) for launch in fake.launches[start:]], list(names)


def test_other_arrays_get_the_same_launches_with_no_python(fake, rig):
    replayed, direct, runs, array = rig
    replayed(array(), array(), array(), 2)
    for _ in range(2):
        arguments = array(), array(), array(), 2
        launches, (first, second) = launched(fake, replayed, *arguments)
        assert launches == launched(fake, direct, *arguments)[0]
        assert second - 2 * 16 >= first + 2 * 96
    assert len(runs) == 1


@pytest.mark.parametrize("change", ["scalar", "shape", "alignment", "overlap", "options"])
def test_anything_else_runs_the_function(fake, rig, change):
    replayed, direct, runs, array = rig
    x, y, out = array(), array((200,)), array()
    replayed(x, y[:96], out, 2)
    arguments = {
        "scalar": (x, y[:96], out, 5),
        "shape": (x, y, out, 2),
        "alignment": (x, y[1:97], out, 2),
        "overlap": (x, y[:96], array(at=x.address), 2),
    }.get(change, (x, y[:96], out, 2))
    with emmy.options(**{"warps": 2} if change == "options" else {}):
        assert launched(fake, replayed, *arguments)[0] == launched(fake, direct, *arguments)[0]
    assert len(runs) == 2


def test_one_array_given_twice_has_a_recording_of_its_own(fake, rig):
    replayed, direct, runs, array = rig
    for _ in range(2):
        x = array()
        for arguments in [(x, x, array(), 2), (x, array(), array(), 2)]:
            assert launched(fake, replayed, *arguments)[0] == launched(fake, direct, *arguments)[0]
    assert len(runs) == 2


def test_host_arrays_always_run_the_function():
    replayed = emmy.replayed(functools.partial(steps, emmy.kernel(add_scaled)), after=0)
    x, out = np.ones(96, np.float16), np.empty(96, np.float16)
    for gain in (1, 2, 2):
        replayed(x, x.copy(), out, gain)
        assert out[0] == 4 * (1 + gain) + 1


def test_a_kind_of_call_is_recorded_only_once_it_recurs(rig):
    _, direct, runs, array = rig
    replayed = emmy.replayed(lambda *arguments: runs.append(arguments[-1]) or direct(*arguments))
    for gain in [1, 2] * 6:
        replayed(array(), array(), array(), gain)
    assert runs == [1, 2] * 4


def test_keywords_are_told_apart_by_name(fake, rig):
    _, direct, runs, array = rig
    replayed = emmy.replayed(lambda x, y, out, gain: runs.append(True) or direct(x, y, out, gain), after=0)
    for first, second in ["xy", "yx"] * 2:
        keywords = {first: array(), second: array(), "out": array(), "gain": 2}
        ours, theirs = (launched(fake, functools.partial(one, **keywords))[0] for one in (replayed, direct))
        assert ours == theirs
    assert len(runs) == 2


def test_an_enclosing_recording_sees_a_warm_functions_launches(fake, rig):
    inner, direct, runs, array = rig
    outer = emmy.replayed(lambda *arguments: inner(*arguments), after=0)
    for function in (inner, inner, outer, outer):
        arguments = array(), array(), array(), 2
        assert launched(fake, function, *arguments)[0] == launched(fake, direct, *arguments)[0]
    assert len(runs) == 2


def test_an_edit_of_the_passes_is_noticed(rig, monkeypatch):
    replayed, _, runs, array = rig
    replayed(array(), array(), array(), 2)
    monkeypatch.setitem(passes.TILE_PASSES, "nothing", lambda program, context: None)
    for _ in range(2):
        replayed(array(), array(), array(), 2)
    assert len(runs) == 2


def test_compiling_launches_nothing_and_records_nothing(fake, rig):
    replayed, _, _, array = rig
    arguments = array(), array(), array(), 2
    for _ in range(2):
        assert len(emmy.compile(replayed, *arguments)) == 3
        replayed(*arguments)
    assert len(fake.launches) == 6


@pytest.mark.parametrize("habit", ["reads a global", "writes a global", "returns a part", "returns a list"])
def test_what_a_recording_could_not_repeat_always_runs(rig, habit):
    *_, runs, array = rig
    add, kept = emmy.kernel(add_scaled), array()

    def function(x):
        runs.append(True)
        out = kept if habit == "writes a global" else emmy.empty(96, like=x)
        add(x, kept if habit == "reads a global" else x, out, 1)
        return {"returns a part": out[1:], "returns a list": [out]}.get(habit)

    replayed = emmy.replayed(function, after=0)
    for _ in range(3):
        replayed(array())
    assert len(runs) == 3


def test_a_saved_kernel_is_recorded_too(fake, rig, tmp_path):
    *_, runs, array = rig
    emmy.kernel(add_scaled).compile(array(), array(), array(), 2).save(tmp_path / "add.ptx")
    loaded = emmy.load_kernel(tmp_path / "add.ptx")
    replayed = emmy.replayed(
        lambda x, y, out: runs.append(True) or loaded(x, y, out, 2) or loaded(x, y, out, 3), after=0
    )
    for _ in range(2):
        replayed(array(), array(), array())
    assert (len(runs), len(fake.launches)) == (1, 4)


def test_a_choice_made_without_tuning_is_not_recorded(fake):
    tuned = emmy.autotune(warps=[1, 2], progress=False)(emmy.kernel(add_scaled))
    replayed = emmy.replayed(lambda *arguments: tuned(*arguments), after=0)
    arguments = [emmy.view(fake.array((96,), np.float16, stream=7)) for _ in range(3)]
    fake.captured.add(7)
    for _ in range(2):
        with pytest.warns(UserWarning, match="cannot be tuned while"):
            replayed(*arguments, 2)


@pytest.mark.parametrize(("arguments", "keywords"), [((3,), {}), ((print,), {"after": -1})])
def test_what_cannot_be_replayed_is_refused(arguments, keywords):
    with pytest.raises(emmy.EmmyError, match=r"takes a function|is not valid"):
        emmy.replayed(*arguments, **keywords)
