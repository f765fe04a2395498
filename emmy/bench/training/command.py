"""Time a training step of Llama 3.2 1B beside torch.compile, and measure its peak memory, on random bf16 weights."""

import argparse
from pathlib import Path

from emmy.bench.harness import files
from emmy.bench.harness.turns import Facts, Job, in_turn, require_transformers
from emmy.bench.training.catalogue import BACKEND, BATCH, COMPILED, CONTENDERS, DEPTH, EAGER, EMMY, LENGTH
from emmy.errors import EmmyError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--depth", type=int, default=DEPTH, metavar="N", help="layers; fewer compile sooner")
    parser.add_argument("--batch", type=int, default=BATCH, metavar="N", help="sequences")
    parser.add_argument("--length", type=int, default=LENGTH, metavar="N", help="tokens in each")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=[*CONTENDERS], help="eager always runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results, with each kernel's time")
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="for compiling them all")


def run(args: argparse.Namespace) -> int:
    require_transformers()
    if min(args.depth, args.batch, args.length - 1) < 1:
        raise EmmyError("--depth and --batch must be 1 or more, and --length 2 or more.")
    names = tuple(name for flag, name in CONTENDERS.items() if flag in args.only or name == EAGER)
    record = {"benchmark": "training", "settings": {key: getattr(args, key) for key in ("depth", "batch", "length")}}
    files.save(args.json, record)
    print(
        f"Llama 3.2 1B, {args.depth} layers, {args.batch} × {args.length} tokens. Compiling takes minutes", flush=True
    )
    jobs = {"step": Job((names, args.depth, args.batch, args.length), {"TORCHINDUCTOR_COMPILE_THREADS": "1"})}
    ((facts, _, result),) = in_turn("emmy.bench.training.runs", jobs, args.timeout)
    files.save(args.json, record | {"facts": facts, "result": result})
    print(", ".join(f"{key} {value}" for key, value in facts.items()))
    if "failure" in result:
        raise EmmyError(f"the timing failed: {result['failure']}")
    for name in names:
        print(f"{name:16}{_describe(name, result)}")
    print(f"AdamW takes {result['optimizer ms']:.1f} ms of each step, and its state {result['state'] / 1e9:.2f} GB.")
    return int(bool(result["failures"].keys() & {EMMY, BACKEND}))


def _describe(name: str, result: Facts) -> str:
    if name in result["failures"]:
        return f"failed. {result['failures'][name]}"
    times, peaks, state = result["ms"], result["bytes"], result["state"]
    text = f"{times[name]:7.1f} ms, {peaks[name] / 1e9:5.2f} GB"
    if COMPILED in times and name != COMPILED:
        text += (
            f": {times[COMPILED] / times[name]:.2f}× the speed of {COMPILED}, and {peaks[name] / peaks[COMPILED]:.2f}× "
            f"its memory ({(peaks[name] - state) / (peaks[COMPILED] - state):.2f}× without AdamW's state)"
        )
    return f"{text}; gradients {result['errors'][name]['gradients']:.1e} from an FP32 run"
