"""Runs the random kernels of many seeds, each in a child process, so that a fault or a hang costs only its own case.

PYTHONPATH=tests python -m fuzz.campaign 0 2000 --processes 4
PYTHONPATH=tests python -m fuzz.campaign 0 300 --processes 15 --device cuda --no-ptxas --timeout 20
PYTHONPATH=tests python -m fuzz.campaign 17 18 --minimise
"""

import argparse
import os
import random
import re
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fuzz.checking import TooLarge, check
from fuzz.kernels import SCHEDULES, write_kernel
from fuzz.minimising import minimise
from fuzz.reference_tiles import Inexact

import emmy
from emmy.bench.harness.worker import Lost, Worker

# Each path through the compiler, and the words by which `.explain()` shows it.
PATHS = {
    "wgmma": r"by wgmma",
    "wgmma from registers": r"from registers, by wgmma",
    "mma.sync": r"by mma\.sync",
    "mma.sync from registers": r"from registers, by mma\.sync",
    "f32 FMAs": r"by f32 FMAs",
    "TMA load": r": by TMA",
    "TMA span ends inside": r"zeroed in shared memory",
    "cp.async": r": by cp\.async",
    "operand through registers": r": through registers",
    "ring of several stages": r"ring for .*: \d+ stages",
    "producer warp": r"filled by a producer warp",
    "product under the next step": r"runs under the next step",
    "skipped mask": r"the mask is skipped",
    "multicast": r"each fetch a part",
    "TMA store": r"through shared memory, by TMA",
    "exchange between threads": r"changes threads",
    "hybrid, tested after the loop": r"tested once after the loop",
    "hybrid, each chunk tested": r"each chunk is tested",
    "FP16 accumulation": r"FP16 accumulation",
    "FP8 on tensor cores": r"e[45]m[23] on tensor cores",
    "integers on tensor cores": r"on tensor cores, exactly",
    "block scales": r"cores, with block scales",
    "widened product": r"widened exactly",
    "swapped operands": r"operands are swapped",
    "loop shared by a cluster": r"steps are shared by",
    "load some steps ahead": r"runs \d+ steps? ahead",
    "shifted span": r"a shifted span",
}
# Those that only the PTX shows.
FORMS = {
    "gather by cp.async": r"(?s)shfl\.sync\.idx(?:(?!shfl|bra).){1,400}cp\.async\.c",
    "cp.async by a producer warp": r"cp\.async\.mbarrier",
    "vector atomic": r"red\.global\.add\S*(\.v\d|x2)",
    "atomic in shared memory": r"red\.shared",
    "paired arithmetic": r"(add|sub|mul)\.rn\.b?f16x2",
}


class Outcome(NamedTuple):
    verdict: str  # "passed", "too large", "inexact" or "FAILED"
    paths: tuple = ()
    error: str = ""


def paths_of(compiled):
    explanation = compiled.explain()
    paths = [path for path, words in PATHS.items() if re.search(words, explanation)]
    return (*paths, *(form for form, words in FORMS.items() if re.search(words, compiled.ptx)))


def judge(case, device, ptxas):
    try:
        compiled = check(case.function(), case.arguments, ("cpu", device), **case.options)
        if ptxas:
            from assembler import assemble  # it needs pytest, which a campaign otherwise does not

            assemble(compiled.ptx)
    except TooLarge:
        return Outcome("too large")
    except Inexact:
        return Outcome("inexact")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        place = " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in reversed(frames))
        message = f"{type(error).__name__}: {str(error)[:700]}"
        return Outcome("FAILED", error=message if isinstance(error, emmy.EmmyError) else f"{message}\n({place})")
    return Outcome("passed", paths_of(compiled))


class Campaign:
    def __init__(self, settings, cache):
        self.settings = settings
        self.environment = {"EMMY_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
        self.own, self.workers = threading.local(), []
        self.deadline = time.monotonic() + settings.seconds

    def judge_apart(self, case):
        if not hasattr(self.own, "worker"):
            self.own.worker = Worker(self.settings.timeout)
            self.workers.append(self.own.worker)
        try:
            outcome = self.own.worker.call(judge, case, self.settings.device, self.settings.ptxas)
        except Lost as lost:
            return Outcome("FAILED", error=f"Lost: {lost}")
        if outcome.error and self.settings.device == "cuda":  # a fault spoils the process's context
            self.own.worker.close()
        return outcome

    def run_seed(self, seed):
        if time.monotonic() > self.deadline:
            return Outcome("not started")
        case = write_kernel(random.Random(seed), self.settings.targets, self.settings.repeats)
        outcome = self.judge_apart(case)
        if outcome.error:
            if self.settings.minimise:
                case = minimise(case, lambda smaller: _kind(self.judge_apart(smaller)) == _kind(outcome))
                outcome = self.judge_apart(case)
            source = "" if self.settings.quiet else case
            print(f"=== seed {seed}: {outcome.error}\n{source}", flush=True)
        return outcome

    def run(self):
        os.environ.update(self.environment)
        try:
            with ThreadPoolExecutor(self.settings.processes) as threads:
                seeds = range(self.settings.start, self.settings.stop)
                return dict(zip(seeds, threads.map(self.run_seed, seeds), strict=True))
        finally:
            for worker in self.workers:
                worker.close()


def _kind(outcome):
    """An error without its names and numbers."""
    return re.sub(r"<kernel \w+>|`\w+`|[-\d,]+", "", outcome.error.partition("\n")[0])[:42]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", choices=("sim", "cuda"), default="sim", help='runs as well as "cpu"')
    parser.add_argument("--targets", nargs="+", default=SCHEDULES, help="a seed's kernel depends on these")
    parser.add_argument("--repeats", type=int, default=1, help="a longer grid: a GPU's blocks then take several tiles")
    parser.add_argument("--no-ptxas", dest="ptxas", action="store_false")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one kernel")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after this long")
    parser.add_argument("--minimise", action="store_true", help="cut each failing kernel down")
    parser.add_argument("--quiet", action="store_true", help="print no source")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        outcomes = Campaign(parser.parse_args(arguments), cache).run()

    hits = Counter(path for outcome in outcomes.values() for path in outcome.paths)
    print(*(f"{hits[path]:6} {path}" for path in PATHS | FORMS), sep="\n")
    verdicts = Counter(outcome.verdict for outcome in outcomes.values())
    print(
        ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()), f"in {time.monotonic() - began:.0f} s"
    )
    if failed := [seed for seed, outcome in outcomes.items() if outcome.error]:
        print("failed seeds:", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
