import argparse

import numpy as np
import pytest
from products import library
from samples import BF16, normal, wide

import emmy
from emmy.bench import error as benchmark
from emmy.numerics import largest_promote_every, measured_error

A, B = normal(40, 500), normal(500, 40)
TALL = normal(11_000, 500)  # enough tiles that the library does not split K, which would cut the chunks short


@pytest.fixture(autouse=True)
def on_the_cpu():
    with emmy.options(device="cpu", target="sm_120"):
        yield


def hybrid_error(promote_every):
    with emmy.options(accumulate="hybrid", promote_every=promote_every):
        return measured_error(TALL, B).relative


def test_the_error_is_that_of_the_current_mode():
    exact = wide(A) @ wide(B)
    with emmy.options(accumulate="hybrid"):
        difference, error = library(A, B) - exact, measured_error(A, B)
    assert error.relative == pytest.approx(np.linalg.norm(difference) / np.linalg.norm(exact))
    assert error.worst == pytest.approx(np.abs(difference).max() / np.abs(exact).max())
    assert measured_error(A, B).relative < error.relative / 100


def test_the_rounding_of_the_operands_is_no_part_of_the_error():
    assert measured_error(A.astype(BF16), B.astype(BF16)).relative < 1e-6


def test_a_result_of_ones_own():
    assert measured_error(A, B, (1.01 * wide(A) @ wide(B)).astype(np.float32)).relative == pytest.approx(0.01, 1e-4)
    with pytest.raises(emmy.EmmyError, match="`result` has shape"):
        measured_error(A, B, A)


@pytest.mark.parametrize("tolerance", [2.3e-4, 3.4e-4, 5e-4])
def test_the_largest_promote_every_meets_the_tolerance_and_the_next_does_not(tolerance):
    largest = largest_promote_every(TALL, B, tolerance)
    assert hybrid_error(largest) <= tolerance < hybrid_error(largest + 16)


def test_promote_every_stops_at_k():
    assert largest_promote_every(A, B, 1.0) == 512
    assert largest_promote_every(A[:, :80], B[:80], 1.0) == 80
    assert largest_promote_every(A[:, :3], B[:3], 1.0) == 16


@pytest.mark.parametrize(
    ("a", "b", "tolerance", "message"),
    [
        (A, B, 1e-5, "even promote_every=16 .* accumulate='fp32'"),
        (A.astype(BF16), B.astype(BF16), 1e-3, "needs f16"),
        (A, B, float("nan"), "tolerance=nan"),
        (np.full_like(A, np.inf), B, 1e-3, "Inf or NaN"),
    ],
)
def test_no_promote_every_will_do(a, b, tolerance, message):
    with pytest.raises(emmy.EmmyError, match=message):
        largest_promote_every(a, b, tolerance)


@pytest.mark.parametrize(
    ("k", "expected"),
    [
        (256, [3.4e-7, 2.0e-4, 3.2e-4, 6.2e-4, 6.2e-4, 2.1e-4]),
        (3840, [4.6e-6, 2.1e-4, 3.2e-4, 6.1e-4, 2.2e-3, 2.1e-4]),
        (32768, [3.8e-5, 2.1e-4, 3.3e-4, 6.1e-4, 6.7e-3, 2.1e-4]),
    ],
)
def test_the_benchmark_gives_the_known_errors(k, expected):
    # The figures come from an independent model on other random data, to two digits.
    assert list(benchmark.measure(48, k).values()) == pytest.approx(expected, rel=0.1)


def bench(*arguments):
    parser = argparse.ArgumentParser()
    benchmark.add_arguments(parser)
    benchmark.run(parser.parse_args(arguments))


def test_the_benchmark_prints_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    bench("--k", "128", "64", "--target", "sm_89", "--plot", str(tmp_path / "error.svg"))
    title, _, _, *rows = capsys.readouterr().out.splitlines()
    assert "RTX 4090" in title and [row.split()[0] for row in rows] == ["64", "128"]
    assert "Hybrid 64" in (tmp_path / "error.svg").read_text()
    with pytest.raises(emmy.EmmyError, match="cannot write"):
        bench("--k", "64", "--plot", str(tmp_path / "absent" / "error.png"))
