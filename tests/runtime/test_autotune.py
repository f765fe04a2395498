"""Tuning off the GPU, where kernels really run, and on the fake driver, where the test says how long each takes."""

import ctypes
import re
import sys
import threading
import weakref

import numpy as np
import pytest
from fake_driver import Gpu
from runtime_kernels import make_matmul

import emmy
from emmy import passes
from emmy.runtime.jit import cache
from emmy.runtime.tuning import compilers, winners
from emmy.runtime.tuning.agreement import disagreement

pytestmark = pytest.mark.filterwarnings("error")
CARD = Gpu().name


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, work):
    monkeypatch.setattr(cache, "_hash_compiler", lambda: cache._COMPILER)
    monkeypatch.setattr(compilers, "_cores", lambda: 1)


def make_add(*configurations, **choices):
    @emmy.autotune(*configurations, **{"progress": False} | choices)
    @emmy.kernel
    def add(x, out, *, BLOCK=128, fault=None):
        emmy.check(x.shape[0] >= BLOCK, "x is shorter than a block")
        for span in emmy.grid(x.shape[0] - (fault == "short"), tile=BLOCK):
            out[span] = x[span] + (2 if fault == "wrong" else 1)

    return add


def problems(tuning):
    return [trial.problem for trial in tuning.trials]


def test_a_call_writes_once_and_tuning_never(device):
    @emmy.autotune(BLOCK=[32, 64], progress=False)
    @emmy.kernel
    def accumulate(x, out, total, *, BLOCK):
        for span in emmy.grid(x.shape[0], tile=BLOCK):
            value = x[span]
            out[span] = 2 * value + 1
            emmy.atomic_add(total, 0, value=value.sum())

    memory, total = np.arange(400, dtype=np.float32), np.ones(1, np.float32)
    x, expected = memory[301:1:-3], memory.copy()
    assert problems(accumulate.tune(x, x, total)) == [None, None]
    assert (memory == expected).all() and total == 1
    accumulate(x, x, total)
    assert total == 1 + expected[301:1:-3].sum()
    expected[301:1:-3] = 2 * expected[301:1:-3] + 1
    assert (memory == expected).all()


@pytest.mark.parametrize(("fault", "how"), [("wrong", "by 5.0e-01"), ("short", "NaN or not written")])
def test_a_wrong_candidate_is_skipped_though_the_output_is_right_already(device, fault, how):
    add, x, out = make_add(fault=[None, fault]), np.ones(200, np.float32), np.full(200, 2, np.float32)
    with pytest.warns(UserWarning, match=f"fault='{fault}' was skipped: `out` differs .*{how}") as caught:
        tuning = add.tune(x, out)
    assert caught[0].filename == __file__
    assert tuning.winner == {"fault": None} and how in problems(tuning)[1]


def test_what_does_not_fit_is_skipped_and_shown(capsys):
    choices = [dict(BM=1024, BN=1024), dict(BM=32, BN=32, transport="tma"), dict(BM=32, BN=32, stages=2)]
    matmul, (a, b, c) = emmy.autotune(choices)(make_matmul()), np.ones((3, 32, 32), np.float16)
    with emmy.options(device="cpu", target="sm_89"):
        matmul(a, b, c)
        assert (c == 32).all() and matmul.tuning.winner == choices[2] and capsys.readouterr().err == ""
        assert matmul.compile(a, b, c).ptx == make_matmul(stages=2).compile(a, b, c, BM=32, BN=32).ptx
        matmul.tune(a, b, c)
    shown = capsys.readouterr().err
    assert "checked 2 of 3" in shown and shown.count("skipped: ") == 2 and "* BM=32 BN=32 stages=2\n" in shown


def test_when_nothing_fits():
    x = np.ones(8, np.float32)
    with pytest.raises(emmy.EmmyError, match=r"(?s)no configuration of add fits.*BLOCK=16: x is shorter.*BLOCK=-1: "):
        make_add([dict(BLOCK=16), dict(BLOCK=-1)])(x, x)
    with pytest.raises(emmy.EmmyError, match="float64") as failure:
        make_add(BLOCK=[4, 8])(x, np.ones(8))
    assert "configuration" not in str(failure.value) and (x == 1).all()


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_no_array_is_kept(fake, where):
    add, x = make_add(BLOCK=[64, 4]), np.ones(8, np.float32)
    with emmy.options(device=where):
        add.tune(x, x)
        add(x, x)
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_what_the_caller_sets_is_not_tuned():
    add, x = make_add(BLOCK=[32, 64], warps=[1, 2]), np.ones(64, np.float32)
    with emmy.options(device="cpu"):
        assert [trial.configuration for trial in add.tune(x, out=x, BLOCK=16).trials] == [{"warps": 1}, {"warps": 2}]
        with emmy.options(warps=4):
            assert [trial.configuration for trial in add.tune(x, x).trials] == [{"BLOCK": 32}, {"BLOCK": 64}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_add(BLOK=[1]), "no constant or option 'BLOK'.*BLOCK"),
        (lambda: make_add(device=["cpu"]), "no constant or option 'device'"),
        (lambda: make_add(x=[1]), "no constant or option 'x'"),
        (lambda: make_add(BLOCK=64), "use a list"),
        (lambda: make_add(BLOCK=[]), "use a list"),
        (lambda: make_add(transport="tma"), "use a list"),
        (lambda: make_add(warps=[0]), "warps=0 is not valid"),
        (lambda: make_add([dict(BLOCK=1)], BLOCK=[2]), "both"),
        (lambda: make_add(BLOCK=[1], key=["x"]), "use a function"),
        (lambda: make_add(BLOCK=[1], tolerance=-1), "zero or more"),
        (lambda: make_add([]), "something to try"),
        (lambda: emmy.autotune(make_matmul()), "something to try"),
        (lambda: emmy.autotune(BM=[1])(lambda x: None), "above `@emmy.kernel`"),
        (lambda: emmy.autotune(warps=[1])(make_add(BLOCK=[1])), "tuned already"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(emmy.EmmyError, match=message) as failure:
        make()
    assert failure.value.location.file == __file__


def test_agreement():
    def differs(result, reference, dtype=emmy.f32, tolerance=None):
        carrier = np.uint16 if dtype is emmy.bf16 else dtype.carrier
        return disagreement(np.array(result, carrier), np.array(reference, carrier), dtype, tolerance) is not None

    assert not differs([np.nan, -np.inf, -0.0, 1.0001], [-np.nan, -np.inf, 0.0, 1])
    assert differs([np.inf], [-np.inf]) and differs([1, 1], [1, np.nan]) and differs([1e-2], [0])
    assert differs([1.0001], [1], tolerance=0) and differs([1.1] + [1] * 99_999, [1] * 100_000)
    assert differs([10**6 + 1], [10**6], emmy.i32, tolerance=1)
    assert differs([2**64 - 1], [2**64 - 2], emmy.u64) and differs([0x3F81], [0x3F80], emmy.u16)
    assert not differs([0x3F81], [0x3F80], emmy.bf16) and differs([0x3F90], [0x3F80], emmy.bf16)


@pytest.fixture
def card(fake):
    """A launch takes as many microseconds as its block has threads, but 128 threads take one."""

    def on_launch(launch):
        fake.microseconds += 1 if launch.block[0] == 128 else launch.block[0]

    fake.on_launch = on_launch
    return fake


def vectors(fake, length=4096, **where):
    return [emmy.view(fake.array((length,), np.float32, **where)) for _ in range(2)]


def count_launches(fake, kernel, *arguments):
    before = len(fake.launches)
    kernel(*arguments)
    return len(fake.launches) - before


def test_the_fastest_wins_and_alone_meets_the_callers_output(card):
    add, (x, out) = make_add(warps=[2, 4, 8]), vectors(card, stream=7)
    add(x, out)
    assert [trial.microseconds for trial in add.tuning.trials] == pytest.approx([64, 1, 256])
    assert re.match(rf"add on {CARD}\n\* warps=4 +1.0 us\n  warps=2 +64.0 us", str(add.tuning))
    assert [launch.block[0] for launch in card.launches if out.address in launch.numbers] == [128]
    assert ctypes.string_at(out.address, 4 * 4096) == b"\xee" * (4 * 4096)
    assert {stream for _, stream in card.timeline} == {7} and len(card.memory) == 2
    assert count_launches(card, add, *vectors(card)) == 1 and card.launches[-1].block[0] == 128
    assert count_launches(card, add, *vectors(card, 5000)) > 1
    assert count_launches(card, add, x, x) > 1


def test_every_run_in_place_starts_from_the_callers_values(card):
    x, seen = np.arange(300, dtype=np.float32)[::-2], []

    def on_launch(launch):
        first = ctypes.c_float.from_address(max(launch.numbers))
        seen.append(first.value)
        first.value += 1

    card.on_launch = on_launch
    make_add(warps=[2, 4])(x, x)
    assert len(seen) > 10 and set(seen) == {299} and x[0] == 300 and card.memory == {}


def test_a_fast_wrong_candidate_loses(card):
    timed = card.on_launch
    card.on_launch = lambda it: (timed(it), [ctypes.memset(n, it.block[0] == 128, 4) for n in it.numbers if n >> 32])
    with pytest.warns(UserWarning, match="warps=4 was skipped"):
        assert make_add(warps=[8, 4, 2], tolerance=0).tune(*vectors(card)).winner == {"warps": 2}


def test_winners_outlive_the_kernel_for_its_card_and_code(card, tmp_path):
    arguments = vectors(card)
    first = make_add(warps=[2, 4]).tune(*arguments)
    again = make_add(warps=[2, 4])
    assert again.compile(*arguments).threads == 128
    assert count_launches(card, again, *arguments) == 1 and again.tuning == first
    assert count_launches(card, make_add(warps=[2, 4], fault=["wrong"]), *arguments) > 1
    emmy.current_options().card.name = "NVIDIA H200"
    assert count_launches(card, make_add(warps=[2, 4]), *arguments) > 1
    assert [path.name for path in winners.files(tmp_path)] == [
        "NVIDIA-H100-80GB-HBM3.v1.tuning",
        "NVIDIA-H200.v1.tuning",
    ]


def test_a_key_shares_a_tuning_only_where_the_same_candidates_fit(card):
    add = make_add([dict(BLOCK=256, warps=2), dict(BLOCK=1024, warps=4)], key=lambda x, out: x.shape[0] > 9000)
    assert [count_launches(card, add, *vectors(card, n)) > 1 for n in (4096, 5000, 9999)] == [True, False, True]
    add(*vectors(card, 300))
    assert add.tuning.winner["BLOCK"] == 256


def test_a_capture_gets_the_known_winner_or_else_the_first(card):
    add, known, new = make_add(warps=[2, 4]), vectors(card, stream=7), vectors(card, 999, stream=7)
    add.tune(*known)
    card.captured = {7}
    assert count_launches(card, add, *known) == 1 and card.launches[-1].block[0] == 128
    with pytest.warns(UserWarning, match="before the capture"):
        assert count_launches(card, add, *new) == 1 and card.launches[-1].block[0] == 64
    with pytest.raises(emmy.EmmyError, match="before the capture"):
        add.tune(*new)
    card.captured = set()
    add(*new)
    assert card.launches[-1].block[0] == 128


def test_inspection_runs_nothing(card):
    (compiled,) = emmy.compile(make_add(warps=[2, 4]), *vectors(card))
    assert compiled.threads == 64 and card.launches == []


def test_workers_compile_what_this_process_would(card, work, monkeypatch):
    monkeypatch.setattr(compilers, "_cores", lambda: 2)
    a, b, c = (emmy.view(card.array((64, 64), np.float16)) for _ in range(3))
    choices = [dict(BM=64, BN=32), dict(BM=64, BN=64), dict(BM=1024, BN=1024)]
    tuning = emmy.autotune(choices, progress=False)(make_matmul()).tune(a, b, c)
    assert [problem is None for problem in problems(tuning)] == [True, True, False]
    assert work["schedule"] == 1  # the one that fails is tried again here, for its error
    assert make_matmul().compile(a, b, c, BM=64, BN=32, BK=64).ptx in [module.ptx for module in card.modules]


def test_a_pass_of_the_users_is_not_left_out(card, monkeypatch):
    seen = []
    monkeypatch.setattr(compilers, "_cores", lambda: 2)
    monkeypatch.setitem(passes.TILE_PASSES, "mine", lambda program, context: seen.append(context.settings.warps))
    make_add(warps=[1, 2, 4]).tune(*vectors(card))
    assert sorted(seen) == [1, 2, 4]


def test_damage_costs_only_the_tunings_that_it_touches(tmp_path):
    keys = [cache.digest(str(number)) for number in range(3)]
    for key in keys:
        winners.store(None, CARD, key, {"key": key[:4]})
    (path,) = winners.files(tmp_path)
    good = path.read_bytes()
    for position in range(len(good)):
        path.write_bytes(good[:position] + bytes([good[position] ^ 1]) + good[position + 1 :])
        found = [winners.load(None, CARD, key) in (None, {"key": key[:4]}) for key in keys]
        assert all(found) and len(winners.read(path)) >= (1 if good[position] == ord("\n") else 2)
    path.write_bytes(good[:-20])
    winners.store(None, CARD, keys[2], {"key": "new"})
    assert [winners.load(None, CARD, key)["key"] for key in keys] == [keys[0][:4], keys[1][:4], "new"]


def test_writers_at_once_lose_nothing(tmp_path):
    threads = [threading.Thread(target=winners.store, args=(None, CARD, cache.digest(str(n)), {})) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (path,) = tmp_path.iterdir()
    assert len(winners.read(path)) == 8


def test_the_library_tunes_only_on_request(card):
    a, b, c = (emmy.view(card.array(shape, np.float16)) for shape in ((512, 64), (64, 512), (512, 512)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["emmy.runtime.jit.kernel"], "_TIMED_CHOICES", 2)
        assert count_launches(card, lambda: emmy.ops.matmul(a, b, out=c)) == 1
        with emmy.options(tune=True):
            assert count_launches(card, lambda: emmy.ops.matmul(a, b, out=c)) > 10
            assert count_launches(card, lambda: emmy.ops.matmul(a[:500], b, out=c[:500])) == 1
    assert len({launch.ptx for launch in card.launches}) == 2
