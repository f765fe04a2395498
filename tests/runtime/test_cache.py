"""The disk cache gives back what was stored, or nothing."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from runtime_kernels import make_matmul, make_scale

import emmy
from emmy import passes
from emmy.runtime.jit import cache, programs

KEY, ENTRY = cache.digest("one"), {"ptx": "x" * 1000}
MATRIX = np.zeros((64, 64), np.float16)


@pytest.fixture(autouse=True)
def unedited_compiler(monkeypatch):
    """Saving a source file while these tests run would otherwise turn the cache off."""
    monkeypatch.setattr(cache, "_hash_compiler", lambda at_import=cache._COMPILER: at_import)


def test_every_truncation_and_flipped_byte_is_a_miss(tmp_path):
    cache.store(str(tmp_path), KEY, {"ptx": "abc"})
    (path,) = tmp_path.iterdir()
    good = path.read_bytes()
    for position in range(len(good)):
        for damaged in (good[:position], good[:position] + bytes([good[position] ^ 1]) + good[position + 1 :]):
            path.write_bytes(damaged)
            assert cache.load(str(tmp_path), KEY) is None
    cache.store(str(tmp_path), KEY, ENTRY)
    assert cache.load(str(tmp_path), KEY) == ENTRY


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache.store(str(tmp_path), KEY, ENTRY)
    other = cache.digest("two")
    (tmp_path / f"{KEY}.kernel").rename(tmp_path / f"{other}.kernel")
    assert cache.load(str(tmp_path), other) is None


def test_entries_are_private(tmp_path):
    folder = tmp_path / "new" / "emmy"
    cache.store(str(folder), KEY, ENTRY)
    (path,) = folder.iterdir()
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(path.stat().st_mode)) == (0o700, 0o600)
    path.chmod(0o666)
    assert cache.load(str(folder), KEY) is None


def test_eviction_takes_the_least_recently_used_and_nothing_foreign(tmp_path, monkeypatch):
    monkeypatch.setenv("EMMY_CACHE_BYTES", "3500")
    keys = [cache.digest(str(number)) for number in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.store(str(tmp_path), key, ENTRY)
        os.utime(tmp_path / f"{key}.kernel", (age, age))
    for name in ("notes.kernel", f"{KEY}.abandoned.partial"):
        (tmp_path / name).write_text("x" * 9000)
        os.utime(tmp_path / name, (0, 0))
    assert cache.load(str(tmp_path), keys[0]) == ENTRY
    cache.store(str(tmp_path), keys[3], ENTRY)
    assert {path.stem for path in tmp_path.iterdir()} == {keys[0], keys[2], keys[3], "notes"}


def test_an_entry_over_the_limit_pushes_no_other_out(tmp_path, monkeypatch):
    monkeypatch.setenv("EMMY_CACHE_BYTES", "3500")
    cache.store(str(tmp_path), KEY, ENTRY)
    os.utime(tmp_path / f"{KEY}.kernel", (0, 0))
    cache.store(str(tmp_path), cache.digest("large"), {"ptx": "x" * 4000})
    assert [path.stem for path in tmp_path.iterdir()] == [KEY]


def test_a_pipe_under_an_entrys_name_is_replaced(tmp_path):
    os.mkfifo(tmp_path / f"{KEY}.kernel")
    assert cache.load(str(tmp_path), KEY) is None
    cache.store(str(tmp_path), KEY, ENTRY)
    assert cache.load(str(tmp_path), KEY) == ENTRY


@pytest.mark.parametrize("fault", ["under a file", "read-only", "no home"])
def test_kernels_compile_with_no_usable_folder_and_one_warning(work, tmp_path, monkeypatch, fault):
    def fail(*_):
        raise RuntimeError("no home") if fault == "no home" else PermissionError("read-only")

    monkeypatch.setattr(cache, "_warned", {})
    if fault == "under a file":
        (tmp_path / "file").touch()
        monkeypatch.setenv("EMMY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    elif fault == "read-only":
        monkeypatch.setattr(cache.tempfile, "mkstemp", fail)  # a folder's mode would not stop the superuser
    else:
        monkeypatch.delenv("EMMY_CACHE_DIR")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setattr(Path, "home", fail)
    with pytest.warns(UserWarning, match="EMMY_CACHE_DIR") as warnings:
        texts = {make_scale(target="sm_89").compile(MATRIX[0], MATRIX[1], factor).ptx for factor in (2, 2.5)}
    assert (len(texts), [warning.filename for warning in warnings]) == (2, [__file__])


def test_a_changed_compiler_has_other_keys_and_stores_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_COMPILER", "as it was at import")
    assert cache.digest("one") != KEY
    cache.store(str(tmp_path), KEY, ENTRY)
    assert list(tmp_path.iterdir()) == []


def test_a_second_process_does_no_compiler_work(tmp_path):
    script = """
import sys, numpy, emmy.passes
from runtime_kernels import make_matmul
if sys.argv[1] == "second":
    emmy.passes.run_passes = None
compiled = make_matmul(target="sm_90a").compile(*numpy.zeros((3, 64, 64), "float16"))
assert ("llvmlite" in sys.modules) == (sys.argv[1] == "first")
print(compiled.ptx, compiled.notes, compiled.launch)
"""
    path = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(emmy.__file__).parents[1])])
    environment = {**os.environ, "EMMY_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script, run], env={**environment, "PYTHONHASHSEED": seed})
        for run, seed in (("first", "1"), ("second", "2"))
    )
    assert b".entry" in first and first == second


def test_each_setting_has_its_own_entry_and_damage_is_rebuilt(tmp_path):
    def compile_all():
        programs._binaries.clear()
        choices = ({"target": "sm_89"}, {"target": "sm_86"}, {"target": "sm_89", "accumulate": "hybrid"})
        kernels = [make_matmul(cache_dir=tmp_path, **choice) for choice in choices]
        return [kernel.compile(MATRIX, MATRIX, MATRIX.copy(), BM=64, BN=32).ptx for kernel in kernels]

    texts = compile_all()
    assert len(set(texts)) == len(list(tmp_path.iterdir())) == 3
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:500])
    assert compile_all() == texts
    assert all(cache.load(str(tmp_path), path.stem) for path in tmp_path.iterdir())


@pytest.mark.parametrize("can_be_watched", [True, False])
def test_an_edited_pass_of_the_users_is_never_stale(work, monkeypatch, tmp_path, can_be_watched):
    choice, hidden = {"kind": "add"}, None if can_be_watched else iter(())

    def replace_products(program, context):
        for op in program.ops("mul", *(hidden or ())):
            op.kind = choice["kind"] if op.result.dtype is emmy.f32 else op.kind

    def result():
        x = np.full(4, 10, np.float32)
        scale(x, x, 3.0)
        return x[0], scale.compile(x, x, 3.0).ptx

    scale = make_scale(device="cpu", target="sm_89")
    with monkeypatch.context() as patch:
        patch.setitem(passes.TILE_PASSES, "mine", replace_products)
        added, schedules = result(), work["schedule"]
        assert result() == added and (work["schedule"] == schedules) == can_be_watched
        choice["kind"] = "sub"
        subtracted = result()
        patch.setitem(passes.TILE_PASSES, "mine", lambda program, context: None)
        assert (added[0], subtracted[0], result()[0]) == (13, 7, 30)
    assert list(tmp_path.iterdir()) == []
    assert len({added[1], subtracted[1], result()[1]}) == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_writers_that_are_killed_or_starved_or_crowded_do_no_harm(tmp_path):
    script, path = Path(__file__).with_name("cache_faults.py"), str(Path(emmy.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, script, tmp_path, "20"], env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
