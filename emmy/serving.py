"""Run `transformers serve`, with every model that it loads accelerated. The server and its flags are transformers'."""

import argparse
import importlib.util

from emmy.errors import EmmyError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # so that every flag, and --help, is passed on
    parser.add_argument("arguments", nargs="*")


def run(args: argparse.Namespace) -> None:
    needed = "torch", "transformers", "accelerate", "fastapi", "uvicorn", "openai"
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise EmmyError(f"emmy serve needs {missing[0]}. In Emmy's folder, run `pip install '.[torch,serve]'`.")
    import typer
    from transformers.cli.serve import Serve

    from emmy.torch.server import accelerate_what_is_served

    accelerate_what_is_served()
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    app(args.arguments, prog_name="emmy serve")
