"""Stream a model's answer to a prompt, and print its speed and peak memory."""

import argparse
import importlib.util
import math
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

import emmy
from emmy.errors import EmmyError
from emmy.ops.quantizing import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, a GGUF file, or a name on Hugging Face")
    parser.add_argument("prompt", help="the user's message, or - to read it from standard input")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--max-tokens", type=int, default=512, metavar="N", help="default 512")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy; default: the checkpoint's")
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument("--quantize", choices=FORMATS, help="while loading")
    parser.add_argument("--group", type=int, metavar="N", help="how many weights share a scale, with --quantize")
    parser.add_argument("--dtype", choices=("f16", "bf16", "f32"), help="default: the checkpoint's")
    parser.add_argument("--accumulate", choices=("fp32", "hybrid", "fp16", "auto"), help="default fp32")
    parser.add_argument("--device", choices=("cuda", "cpu"))


def run(args: argparse.Namespace) -> None:
    if args.max_tokens < 1:
        raise EmmyError(f"--max-tokens must be 1 or more, not {args.max_tokens}.")
    if args.temperature is not None and not 0 <= args.temperature < math.inf:
        raise EmmyError(f"--temperature must be 0 or more, not {args.temperature}.")
    if args.seed is not None and not 0 <= args.seed < 1 << 64:
        raise EmmyError(f"--seed must be from 0 to 2^64 - 1, not {args.seed}.")
    if args.raw and args.system is not None:
        raise EmmyError("--system needs the chat template, which --raw leaves out. Pass one of them.")
    prompt = _prompt(args.prompt)
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise EmmyError("emmy generate needs PyTorch and transformers. In Emmy's folder, run `pip install '.[torch]'`.")
    with emmy.options(device=args.device):
        _generate(args, prompt)


def _prompt(argument: str) -> str:
    try:
        prompt = sys.stdin.read() if argument == "-" else argument
        prompt.encode()
    except UnicodeError:
        raise EmmyError("the prompt is not valid UTF-8. Save it as UTF-8.") from None
    if not prompt.strip():
        raise EmmyError("the prompt is empty. Give some text.")
    return prompt.removeprefix("\ufeff")


def _generate(args: argparse.Namespace, prompt: str) -> None:
    import torch

    from emmy.torch import load
    from emmy.torch.checkpoints.loading import DTYPES, read_tokenizer

    options = {"accumulate": args.accumulate} if args.accumulate else {}
    try:
        model = load(args.model, dtype=DTYPES.get(args.dtype), quantize=args.quantize, group=args.group, **options)
        tokenizer = read_tokenizer(args.model)
        tokens = _encode(tokenizer, prompt, args.system, args.raw)
        most = _most_tokens(model, len(tokens), args.max_tokens)
        torch.seed() if args.seed is None else torch.manual_seed(args.seed)
        ids, streamer = torch.tensor([tokens], device=model.device), _streamer(tokenizer)
        settings = _settings(model.generation_config, tokenizer, args.temperature)
        ids = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, streamer=streamer, **settings
        )
    except torch.OutOfMemoryError:
        raise EmmyError(
            "the GPU's memory is full. Use a shorter prompt, a quantised model or --quantize int4."
        ) from None
    if int(ids[0, -1]) not in settings["eos_token_id"]:
        print(f"Stopped at {'--max-tokens' if most == args.max_tokens else 'the end of the context'}.", file=sys.stderr)
    print(_speed(len(tokens), streamer.times), _peak_memory(model.device), sep="\n", file=sys.stderr)


def _encode(tokenizer: Any, prompt: str, system: str | None, is_raw: bool) -> list[int]:
    import jinja2

    if is_raw or not tokenizer.chat_template:
        if system is not None:
            raise EmmyError("this model has no chat template, so it takes no --system. Put that text in the prompt.")
        return tokenizer.encode(prompt, verbose=False)
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise EmmyError(f"the model's chat template failed: {error}. Try without --system, or with --raw.") from None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _most_tokens(model: Any, given: int, asked: int) -> int:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or given + asked
    if given >= context:
        raise EmmyError(f"the prompt has {given} tokens, and the model's context holds {context}. Shorten it.")
    return min(asked, context - given)


def _settings(defaults: Any, tokenizer: Any, temperature: float | None) -> dict[str, Any]:
    ends = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
    ends = [end for end in dict.fromkeys([*ends, tokenizer.eos_token_id]) if end is not None]
    # One sequence is never padded, and a streamer takes no beams.
    settings = {"eos_token_id": ends, "pad_token_id": (ends or [0])[0], "num_beams": 1}
    if temperature is None:
        return settings
    return settings | ({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False})


def _streamer(tokenizer: Any) -> Any:
    import transformers

    class Timed(transformers.TextStreamer):
        """Notes when the prompt went in, and when each token came out."""

        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.times: list[float] = []

        def put(self, value: Any) -> None:
            self.times.append(time.perf_counter())
            super().put(value)

    return Timed()


def _speed(given: int, times: list[float]) -> str:
    """The rate is the median step's, since the first steps compile kernels."""
    first, *steps = (later - earlier for earlier, later in pairwise(times))
    lines = [f"Prompt: {given} token{'s' * (given > 1)} in {first:.2f} s, with any compiling"]
    if steps:
        rate = 1 / statistics.median(steps)
        lines.append(f"Answer: {len(steps) + 1} tokens in {sum(steps):.2f} s more, {rate:.1f} tokens a second (median)")
    return "\n".join(lines)


def _peak_memory(device: Any) -> str:
    import torch

    peaks = [f"{torch.cuda.max_memory_reserved(device) / 1e9:.2f} GB on the GPU"] if device.type == "cuda" else []
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks.append(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB on the host")
    return f"Peak memory: {', '.join(peaks) or 'unknown'}"
