"""The flags that several subcommands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from engine.control.names import PROPOSERS
from engine.core.messages import DraftPrefill
from graphs import host
from graphs.spec import Format, Numerics

Command = TypeVar("Command", bound=Callable[..., Any])


class Between(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


class Positive(Between):
    def __init__(self, most: float = 1e9) -> None:
        super().__init__(1e-9, most)

    def _describe_range(self) -> str:
        return f"0<x<={self.max:g}"


def numbers(context: click.Context, flag: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 1,2,4") from None


threads_flag = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    default=host.default_threads,
    help="CPU threads.  [default: one per core]",
)
kv_tokens_flag = click.option(
    "--kv-tokens",
    type=click.IntRange(min=1),
    help="Size of the KV pool; never less than one context.  [default: a quarter of free memory]",
)
proposer_flag = click.option(
    "--proposer",
    type=click.Choice(PROPOSERS),
    default="auto",
    show_default=True,
    help="Who drafts: the draft model, lookup in the request's text, a remote one, or the best.",
)
draft_prefill_flag = click.option(
    "--draft-prefill",
    type=click.Choice(get_args(DraftPrefill)),
    default="lazy",
    show_default=True,
    help="When the draft model reads a prompt.",
)
max_gap_flag = click.option(
    "--max-gap",
    "max_gap_ms",
    type=Positive(),
    metavar="MS",
    help="The longest that a stream waits while others are prefilled.  [default: from the profile]",
)


def build_flags(command: Command) -> Command:
    """Each is None unless given, so that a preset can fill it."""
    formats = click.Choice(get_args(Format))

    def listed(name: str, text: str) -> Callable[[Command], Command]:
        return click.option(name, callback=numbers, metavar="N,N", help=text)

    flags = [
        click.option("--draft", metavar="MODEL", help="A smaller model with the same tokenizer."),
        click.option(
            "--backend",
            metavar="NAME",
            help="auto, cpu, cuda, tensorrt or reference.  [default: auto]",
        ),
        click.option(
            "--arch", metavar="sm_90", help="Build for a GPU that is not in this machine."
        ),
        click.option("--weights", type=formats, help="[default: the checkpoint's precision]"),
        click.option("--draft-weights", type=formats, help="[default: int8 on a CPU]"),
        listed("--batch", "Batch sizes.  [default: 1,2,4,8]"),
        listed("--k", "Draft depths; 0 is always built.  [default: 0,1,2,3,5]"),
        listed("--prefill", "Prefill chunk sizes.  [default: 16,64, and 256 on a GPU]"),
        click.option("--max-context", type=int, help="[default: the model's, up to 8192]"),
        click.option(
            "--numerics",
            type=click.Choice(get_args(Numerics)),
            help="fast lets cuBLAS compete, and may give up equal tokens.  [default: exact]",
        ),
        click.option("--preset", type=click.Path(path_type=Path), help="These options as TOML."),
    ]
    for flag in reversed(flags):
        command = flag(command)
    return command
