"""A stand-in for `torch.cuda`, so that the benchmarks' own logic runs on a CPU. Its times mean nothing."""

import contextlib
import pickle
import threading
from types import SimpleNamespace

import pytest

import emmy
from emmy import testing
from emmy.bench import gemm
from emmy.bench.harness import runner


class PretendCuda:
    """Graphs replay no work. They advance a clock by what was `spend`t while they were captured, or by 1 ms."""

    def __init__(self):
        self.milliseconds = 0.0
        self.capturing = None
        self.replayed = []

    def spend(self, microseconds, label=None):
        if self.capturing is not None:
            self.capturing.milliseconds += microseconds / 1000
            self.capturing.label = label

    def CUDAGraph(self):
        def replay():
            self.milliseconds += graph.milliseconds or 1
            self.replayed.append(graph.label)

        graph = SimpleNamespace(milliseconds=0, label=None, replay=replay)
        graph.capture_begin = lambda: setattr(self, "capturing", graph)
        graph.capture_end = lambda: setattr(self, "capturing", None)
        return graph

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=self.synchronize, elapsed_time=lambda end: end.time - event.time)
        event.record = lambda: setattr(event, "time", self.milliseconds)
        return event

    def get_device_properties(self, device):
        return SimpleNamespace(L2_cache_size=4096)

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self, *_):
        pass

    empty_cache = current_device = current_stream = Stream = synchronize


class InProcessWorker:
    """Calls and results are pickled, as they are for a real worker."""

    lock = threading.Lock()

    def __init__(self, timeout, environment):
        pass

    def call(self, function, *arguments, patience=1):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        with self.lock:
            return pickle.loads(pickle.dumps(function(*arguments)))

    def close(self):
        pass


@pytest.fixture
def pretend_gpu(monkeypatch):
    torch = pytest.importorskip("torch")
    pretend = SimpleNamespace(**vars(torch))
    pretend.cuda = PretendCuda()
    pretend.Generator = lambda device: torch.Generator()
    pretend.randn = lambda *shape, device, **others: torch.randn(*shape, **others)
    monkeypatch.setattr(testing, "torch_on_gpu", lambda: pretend)
    monkeypatch.setattr(testing, "_capture_stream", lambda device: None)
    monkeypatch.setattr(runner, "Worker", InProcessWorker)
    monkeypatch.setattr(runner, "_start", lambda worker: {"card": "a pretend card"})
    with emmy.options(device="cpu"):
        yield pretend.cuda
    gemm._weights.cache_clear()
