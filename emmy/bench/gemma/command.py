"""Time Gemma 4 12B, whole and kernel by kernel, beside eager PyTorch and torch.compile."""

import argparse
import tempfile
from collections.abc import Iterator
from typing import Any

from emmy.bench.gemma.config import COMPILED, EAGER, EMMY, Config
from emmy.bench.harness import files, runner
from emmy.bench.harness.report import Report, Row, summarize
from emmy.bench.harness.turns import Job, in_turn, require_transformers
from emmy.errors import EmmyError
from emmy.hardware.targets import TARGETS

PARTS = ("prefill", "decode", "start", "accuracy", "kernels")
START_TOKENS = 512
Results = dict[str, dict[str, Any]]  # by measurement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", help="a folder, or a name on Hugging Face; by default the weights are random")
    parser.add_argument("--layers", type=int, metavar="N", help="only the first N, for tuning")
    parser.add_argument("--prefill", nargs="+", type=int, default=[512, 2048, 8192], metavar="TOKENS")
    parser.add_argument("--decode", type=int, default=2048, metavar="TOKENS", help="the context (default 2048)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--target", choices=TARGETS)
    parser.add_argument("--accumulate", choices=("fp32", "hybrid", "fp16", "auto"))
    runner.add_arguments(parser, timeout=900, only=PARTS)


def run(args: argparse.Namespace) -> int:
    if min(*args.prefill, args.decode) < 8:
        raise EmmyError("--prefill and --decode must be 8 or more.")
    require_transformers()
    baseline = files.load(args.baseline, "gemma", ("facts", "results")) if args.baseline else None
    peers = () if baseline else (EAGER,) if args.no_compile else (EAGER, COMPILED)
    options = {name: value for name in ("target", "accumulate") if (value := getattr(args, name))}
    config = Config(args.checkpoint, args.layers, args.prefill, args.decode, options, peers)
    results: Results = {}
    record: dict[str, Any] = {"peers": peers, "results": results}
    files.save(args.json, record)
    for facts, name, result in _measurements(config, args.only, args.timeout):
        if not results:
            record["facts"] = facts = facts | options | {"weights": args.checkpoint or "random"}
            print(", ".join(f"{key} {value}" for key, value in facts.items()))
            if baseline:
                must_match = {key: facts[key] for key in ("card", "layers", "weights")}
                files.accept_baseline(args.baseline, baseline["facts"], must_match)
        if baseline and "ms" in result:
            result["ms"] = baseline["results"].get(name, {}).get("ms", {}) | result["ms"]
        results[name] = result
        files.save(args.json, record)
        print(_describe(name, result), flush=True)
    print(_summary(results))
    return int(any(map(_has_failed, results.values())))


def _measurements(config: Config, only: list[str] | None, timeout: float) -> Iterator[tuple[dict[str, Any], str, Any]]:
    lengths = {f"prefill {tokens}": tokens for tokens in config.prefill} | {f"decode {config.decode}": config.decode}
    lengths |= {"start cold": START_TOKENS, "start warm": START_TOKENS, "accuracy": 1, "kernels": 1}
    lengths = {name: lengths[name] for name in runner.select(lengths, only)}
    with tempfile.TemporaryDirectory() as folder:
        empty_caches = {"EMMY_CACHE_DIR": f"{folder}/emmy", "CUDA_CACHE_PATH": f"{folder}/driver"}
        jobs = {
            name: Job((config, tokens), empty_caches if "start" in name else {}) for name, tokens in lengths.items()
        }
        print("Building the model" + ", and compiling it, which takes minutes" * (COMPILED in config.peers), flush=True)
        yield from in_turn("emmy.bench.gemma.runs", jobs, timeout)


def _describe(name: str, result: dict[str, Any]) -> str:
    if "failure" in result:
        return f"{name:14}failed. {result['failure']}"
    if name == "kernels":
        return "\n".join(_kernel_table(group, rows) for group, rows in result.items())
    if name == "accuracy":
        phases = (f"{phase} {errors[EMMY]:.2e} ({EAGER} {errors[EAGER]:.2e})" for phase, errors in result.items())
        return f"{name:14}the logits' distance from FP32: {', '.join(phases)}"
    if "seconds" in result:
        return f"{name:14}{result['seconds']:.2f} s from accelerate to the first token"
    times, peaks = result["ms"], result["bytes"]
    cells = [f"{EMMY} {times[EMMY]:.2f} ms"]
    cells += [f"{peer} {times[peer]:.2f} ({times[peer] / times[EMMY]:.2f}×)" for peer in times if peer != EMMY]
    others = {"new length ms": "at a new length", "new tiles ms": "at a far one", "generate ms": "through generate"}
    for key, how in others.items():
        if key in result:
            cells.append(f"{EMMY} {how} {result[key]:.2f}")
    return f"{name:14}{', '.join(cells)}; peak {peaks[EMMY] / 1e9:.3f} GB, {EAGER} {peaks[EAGER] / 1e9:.3f}"


def _kernel_report(rows: list[dict[str, Any]]) -> Report:
    return Report("gemma", {}, {}, [EAGER, EMMY], [row["case"] for row in rows], [Row(**row) for row in rows])


def _kernel_table(group: str, rows: list[dict[str, Any]]) -> str:
    report = _kernel_report(rows)
    lines = [f"\n{group} kernels, by the number of tokens.{report.header()}", *map(report.row, report.rows)]
    return "\n".join(lines) + report.footer()


def _summary(results: Results) -> str:
    lines = [""]
    if "failure" not in (groups := results.get("kernels", {"failure": ""})):
        lines.append("All kernels." + _kernel_report([row for rows in groups.values() for row in rows]).footer())
    times = {name: result["ms"] for name, result in results.items() if "ms" in result}
    for peer in (EAGER, COMPILED):
        if speedups := {name: row[peer] / row[EMMY] for name, row in times.items() if peer in row}:
            mean, worst, case, count = summarize(speedups)
            lines.append(
                f"The model against {peer}: geometric mean {mean:.2f}× over {count} cases, worst {worst:.2f}× ({case})"
            )
    return "\n".join(lines)


def _has_failed(result: dict[str, Any]) -> bool:
    if "failure" in result:
        return True
    if "prefill" in result:
        return not all(errors[EMMY] <= 2 * errors[EAGER] for errors in result.values())
    return any(row["failures"] for rows in result.values() if isinstance(rows, list) for row in rows)
