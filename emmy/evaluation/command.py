"""Measure a causal model's perplexity and last-word accuracy, under stock PyTorch and under each accumulation."""

import argparse
import contextlib
import importlib.util
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import emmy
from emmy.errors import EmmyError
from emmy.evaluation import formats, samples
from emmy.evaluation.estimates import Estimate, Scores, accuracy, perplexity
from emmy.hardware.targets import TARGETS
from emmy.ops.quantizing import FORMATS

FORMAT_VERSION = 1
MODES = ("stock", "fp32", "hybrid", "fp16")
LONGEST_CONTEXT = 2048
Results = dict[str, dict[str, Estimate]]  # by mode, then by column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, a GGUF file, or a name on Hugging Face")
    parser.add_argument("file", type=Path, help="running text, or passages in JSON, JSON lines, CSV or TSV")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="default: all")
    parser.add_argument("--field", help="the JSON field or the column that holds a passage (default text)")
    parser.add_argument("--lines", action="store_true", help="take each line of a text file as a passage")
    parser.add_argument("--limit", type=_count, metavar="N", help="only the first N passages or windows")
    parser.add_argument("--context", type=_count, metavar="TOKENS", help="default: the model's, up to 2048")
    parser.add_argument("--batch-tokens", type=_count, default=4096, metavar="TOKENS", help="default 4096")
    parser.add_argument("--dtype", choices=("f16", "bf16", "f32"), default="f16")
    parser.add_argument("--quantize", choices=FORMATS, help="while loading")
    parser.add_argument("--group", type=_count, metavar="N", help="how many weights share a scale, with --quantize")
    parser.add_argument("--device", choices=("cuda", "cpu"))
    parser.add_argument("--target", choices=TARGETS, help="on the CPU, whose arithmetic to use")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, after each mode")


def run(args: argparse.Namespace) -> None:
    if args.dtype != "f16" and {"hybrid", "fp16"} & set(args.modes):
        raise EmmyError(f"hybrid and fp16 accumulation apply to f16 only. With {args.dtype}, pass --modes stock fp32.")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise EmmyError(f"--json: cannot write {args.json}. Name a file in a folder that exists.")
    corpus = formats.read(args.file, args.field, args.lines)
    if args.json and args.json.exists() and args.json.samefile(args.file):
        raise EmmyError(f"--json would overwrite {args.file}, the text to score. Name another file.")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise EmmyError("emmy eval needs PyTorch and transformers. In Emmy's folder, run `pip install '.[torch]'`.")
    with emmy.options(device=args.device, target=args.target):
        _evaluate(args, corpus)


def _evaluate(args: argparse.Namespace, corpus: formats.Corpus) -> None:
    from emmy.evaluation import loading, scoring
    from emmy.torch import accelerate, report, restore

    options, (lines, are_passages, skipped) = emmy.current_options(), corpus
    model, tokenizer = loading.load(args.model, args.dtype, options.device == "cuda", args.quantize, args.group)
    context = _context(args.context, getattr(model.config.get_text_config(), "max_position_embeddings", None))
    if are_passages:
        chosen = [samples.passage(line, tokenizer, context) for line in lines[: args.limit]]
    else:
        chosen = samples.windows(lines, tokenizer, context)[: args.limit]
    facts = {
        "model": args.model,
        "dtype": args.dtype,
        **{name: value for name in ("quantize", "group") if (value := getattr(args, name))},
        "device": options.card.name if options.card else options.device,
        "target": options.target.name,
        "passages" if are_passages else "windows": len(chosen),
        "tokens": sum(len(sample.tokens) - 1 for sample in chosen),
    }
    print(", ".join(f"{name} {value}" for name, value in facts.items()), flush=True)
    if skipped:
        facts["skipped"] = skipped
        print(f"Skipped {skipped} empty passage{'s' * (skipped > 1)} in {args.file}.", flush=True)
    scores: dict[str, Scores] = {}
    for mode in dict.fromkeys(args.modes):
        if mode == "stock":
            restore(model)
        elif report(accelerate(model, accumulate=mode)).left and not set(scores) - {"stock"}:
            print(report(model), flush=True)  # part of the model is not under test
        with loading.on_pytorch() if mode == "stock" else contextlib.nullcontext():
            scores[mode] = scoring.score(model, chosen, args.batch_tokens, mode)
        reference = "fp32" if "fp32" in scores else next(iter(scores))
        results = _results(scores, reference, are_passages)
        if args.json:
            _save(args.json, {"version": FORMAT_VERSION, **facts, "reference": reference}, results)
    print(f"Each ± is a standard error. Differences are from {reference}, paired sample by sample.\n")
    print(_table(results))


def _context(asked: int | None, models: int | None) -> int:
    if asked is None:
        return min(models or LONGEST_CONTEXT, LONGEST_CONTEXT)
    if not 2 <= asked <= (models or asked):
        raise EmmyError(f"--context must be from 2 to the model's limit, {models}, not {asked}.")
    return asked


def _results(scores: Mapping[str, Scores], reference: str, with_accuracy: bool) -> Results:
    results: Results = {mode: {} for mode in scores}
    for measure in (perplexity, accuracy) if with_accuracy else (perplexity,):
        for mode, row in results.items():
            statistic = measure(scores[mode])
            row[measure.__name__] = statistic.estimate()
            row[f"{measure.__name__} difference"] = statistic.minus(measure(scores[reference])).estimate()
    return results


def _table(results: Results) -> str:
    rows = [["", *next(iter(results.values()))]]
    rows += [[mode, *(_cell(*entry) for entry in row.items())] for mode, row in results.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)


def _cell(column: str, estimate: Estimate) -> str:
    sign, (digits, unit) = "+" if "difference" in column else "", (2, "%") if "accuracy" in column else (4, "")
    error = "?" if math.isnan(estimate.error) else f"{estimate.error:.{digits}f}"
    return f"{estimate.value:{sign}.{digits}f}{unit} ± {error}"


def _save(path: Path, facts: dict[str, Any], results: Results) -> None:
    def plain(estimate: Estimate) -> dict[str, float | None]:
        return {name: number if math.isfinite(number) else None for name, number in estimate._asdict().items()}

    modes = {mode: {column: plain(estimate) for column, estimate in row.items()} for mode, row in results.items()}
    try:
        path.write_text(json.dumps({**facts, "modes": modes}, indent=1))
    except OSError as error:
        raise EmmyError(f"--json: cannot write {path}: {error.strerror}.") from None


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
