import numpy as np
import pytest

from emmy import testing


def test_compare():
    assert testing.compare(np.float16([3, 5]), np.float64([3, 4])) == (0.2, 0.25)
    assert testing.compare(np.float32([0.5]), np.zeros(1)) == (0.5, 0.5)
    assert testing.compare(np.zeros((0, 2)), np.zeros((0, 2))) == (0, 0)


@pytest.mark.filterwarnings("error")
def test_a_tensor_that_needs_a_gradient_draws_no_warning():
    torch = pytest.importorskip("torch")
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # or only the first test to draw it would see it
    try:
        assert testing.compare(torch.tensor([3.0, 5.0], requires_grad=True), torch.tensor([3.0, 4.0])) == (0.2, 0.25)
    finally:
        torch.set_warn_always(before)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.1])
def test_one_wrong_element_in_a_million_fails(wrong):
    result, exact = np.ones(10**6, np.float16), np.ones(10**6)
    testing.assert_close(result, exact, 1e-3)
    result[-1] = wrong
    with pytest.raises(AssertionError, match="wrong result"):
        testing.assert_close(result, exact, 1e-3)


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        testing.compare(np.ones((4, 1)), np.ones((4, 4)))


def test_race_gives_the_time_of_one_call_over_every_input(pretend_gpu):
    contenders = {"short": pretend_gpu.spend, "long": lambda item: pretend_gpu.spend(10 * item)}
    assert testing.race(contenders, [1, 2, 6]) == pytest.approx({"short": 3, "long": 30})


def test_contenders_take_turns(pretend_gpu):
    testing.race({name: lambda _, name=name: pretend_gpu.spend(1, name) for name in "abc"}, [None], rounds=2)
    assert "".join(pretend_gpu.replayed[::2]) == "abc" + "bca" + "cab"


def test_cold_copies_fill_the_cache_three_times(pretend_gpu):
    tensor = pytest.importorskip("torch").arange(128.0)
    copies = testing.cold_copies(tensor)
    assert len({copy.data_ptr() for copy in copies}) * tensor.nbytes == 3 * 4096
    assert all(copy.equal(tensor) for copy in copies)
