"""Whole-model measurements, each in a process of its own. All build and compile at once, and then take turns."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from emmy.bench.harness.worker import Lost, Worker
from emmy.errors import EmmyError

Facts = dict[str, Any]


class Job(NamedTuple):
    arguments: tuple[Any, ...]
    environment: Mapping[str, str] = {}


def require_transformers() -> None:
    """Without an import, which is left to the workers."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise EmmyError("this needs PyTorch and transformers. In Emmy's folder, run `pip install '.[torch]'`.")


def in_turn(
    module: str, jobs: Mapping[str, Job], timeout: float, at_once: int | None = None
) -> Iterator[tuple[Facts, str, Facts]]:
    """The machine's facts, and each job's name and result. The module has `prepare(name, ...)` and `measure(name)`.

    Put the largest jobs last. They then start to compile first, and run when the others have left the card.
    """
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(at_once or len(jobs)))
        workers = {name: Worker(timeout, job.environment) for name, job in jobs.items()}
        for worker in workers.values():
            stack.callback(worker.close)
        started = [
            pool.submit(_call, workers[it], module, "prepare", it, *jobs[it].arguments) for it in reversed([*jobs])
        ]
        prepared = [future.result() for future in reversed(started)]
        facts = next((one for one in prepared if "failure" not in one), None)
        if facts is None:
            raise EmmyError(f"the benchmark could not start: {prepared[0]['failure']}")
        for (name, worker), outcome in zip(workers.items(), prepared, strict=True):
            result = outcome if "failure" in outcome else _call(worker, module, "measure", name)
            worker.close()
            yield facts, name, result


def _call(worker: Worker, *arguments: Any) -> Facts:
    try:
        return worker.call(_in_worker, *arguments)
    except (Lost, EmmyError) as error:
        return {"failure": str(error)}


def _in_worker(module: str, function: str, *arguments: Any) -> Any:
    """By name, so that only the workers import PyTorch."""
    return getattr(importlib.import_module(module), function)(*arguments)
