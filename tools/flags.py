"""The flags that several commands share, and the ways to declare one."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from engine.control.names import PROPOSERS
from engine.core.messages import DraftPrefill, Limits
from engine.text.templates import ChatTemplate
from graphs import host
from graphs.bundle.source import Bundle
from graphs.checkpoints.text_settings import read_chat_template
from graphs.errors import UserError
from graphs.models.quantize import Format
from graphs.spec import ActivationBits, KvFormat, Numerics
from graphs.storage import require_writable, write_record

Command = Callable[..., Any]
Flag = Callable[[Command], Command]

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)
COUNT = click.IntRange(1, 2**20)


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


def option(name: str, kind: Any, default: Any = None, help: str = "", **more: Any) -> Flag:
    """Its help shows the default. A second word of `name` is the parameter's, if that differs."""
    shown = not callable(default)
    more |= {} if default is None else {"default": default, "show_default": shown}
    return click.option(*name.split(), type=kind, help=help, **more)


def list_option(name: str, default: str | None = None, help: str = "", each: Any = int) -> Flag:
    def parse(context: click.Context, flag: click.Parameter, text: str | None) -> list[Any] | None:
        try:
            return None if text is None else [*map(each, text.split(","))]
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a list of numbers such as 1,2,4") from None

    return option(name, str, default, help, callback=parse, metavar="N,N" if each is int else "X,X")


def output_option(suffix: str, help: str = "Also write the report here.", **more: Any) -> Flag:
    """Such as `--json`, for `json_path`. That it can be written is checked before the work."""

    def check(context: click.Context, flag: click.Parameter, path: Path | None) -> Path | None:
        if path:
            require_writable(path)
        return path

    return option(f"--{suffix} {suffix}_path", FILE, help=help, callback=check, **more)


def saves_report(command: Command) -> Command:
    """Adds `--json`, and writes there the record that the command returns."""

    @functools.wraps(command)
    def saving(json_path: Path | None, **flags: Any) -> None:
        report = command(**flags)
        if json_path:
            write_record(json_path, report)

    return output_option("json")(saving)


def stacked(*flags: Flag) -> Flag:
    return lambda command: functools.reduce(lambda one, flag: flag(one), reversed(flags), command)


def grouped(name: str, kind: Callable[..., object], *flags: Flag) -> Flag:
    """Hands a command these flags as one argument: a record with a field for each."""

    def gather(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**given: Any) -> Any:
            fields = inspect.signature(kind).parameters.keys() & given.keys()
            record = kind(**{field: given.pop(field) for field in fields})
            return command(**given, **{name: record})

        return gathered

    return stacked(*flags, gather)


def _check_template(context: click.Context, flag: click.Parameter, path: Path | None) -> str | None:
    if path and (fault := ChatTemplate(read_chat_template(path), {}).syntax_error()):
        raise UserError(f"{path} is not Jinja: {fault}")
    return str(path) if path else None


bundle_argument = click.argument("bundle", type=PATH, callback=lambda _, __, path: Bundle(path))
threads_flag = option(
    "--threads",
    click.IntRange(1, 1024),
    host.default_threads,
    "CPU threads.  [default: one per core]",
)
kv_tokens_flag = option(
    "--kv-tokens",
    click.IntRange(min=1),
    help="Size of the KV pool; never less than one context.  "
    "[default: a quarter of free memory; 90% to serve a bundle on a GPU]",
)
policy_flag = option(
    "--policy", str, "adaptive", "adaptive, off, fixed:K, tree:N or schedule:1-2=5,3-8=1."
)
prefix_cache_flag = option(
    "--prefix-cache/--no-prefix-cache",
    bool,
    True,
    "Keep the KV of earlier requests for those that begin alike.",
)
# What a core is told, whether it is real or simulated.
core_flags = stacked(
    option(
        "--proposer",
        click.Choice(PROPOSERS),
        "auto",
        "Who drafts: the bundle's drafter, lookup, earlier answers, a remote one, or the best.",
    ),
    option(
        "--draft-prefill",
        click.Choice(get_args(DraftPrefill)),
        "lazy",
        "When the draft model reads a prompt.",
    ),
    option(
        "--max-gap max_gap_ms",
        Positive(),
        metavar="MS",
        help="The longest that a stream waits while others are prefilled.  "
        "[default: from the profile]",
    ),
    grouped("limits", Limits),
    kv_tokens_flag,
    threads_flag,
)
_FORMATS = click.Choice(get_args(Format))
# Each is None unless given, so that a preset can fill it.
build_flags = stacked(
    option(
        "--draft",
        str,
        metavar="MODEL",
        help="A smaller model, a head, auto, self, mtp or none.  [default: mtp, if it has that]",
    ),
    option("--revision", str, metavar="REV", help="A branch, tag or commit.  [default: main]"),
    option(
        "--chat-template",
        FILE,
        help="Jinja, to take the place of the model's own.",
        callback=_check_template,
    ),
    option("--lora", str, metavar="ADAPTER", help="A PEFT adapter to merge into the model."),
    option(
        "--backend",
        str,
        metavar="NAME",
        help="auto, cpu, cuda, tensorrt or reference.  [default: auto]",
    ),
    option("--arch", str, metavar="sm_90", help="Build for a GPU that is not in this machine."),
    option("--weights", _FORMATS, help="[default: what the checkpoint holds]"),
    option("--draft-weights", _FORMATS, help="[default: int8 on a CPU]"),
    option(
        "--activation-bits",
        click.Choice(get_args(ActivationBits)),
        help="What a CPU multiplies int8 weights with. 16 is closer and slower.  [default: 8]",
    ),
    list_option("--batch", help="Batch sizes.  [default: 1,2,4,8; on a GPU, up to 256]"),
    list_option("--k", help="Draft depths; 0 is always built.  [default: 0,1,2,3,5]"),
    list_option("--tree", help="Sizes of trees, in drafts: even numbers.  [default: none]"),
    list_option("--prefill", help="Prefill chunk sizes.  [default: 16,64; on a GPU, up to 4096]"),
    option("--max-context", int, help="[default: the model's, up to 8192, or 32768 on a GPU]"),
    option("--kv", click.Choice(get_args(KvFormat)), help="fp8 is for a GPU.  [default: fp16]"),
    option(
        "--numerics",
        click.Choice(get_args(Numerics)),
        help="fast lets cuBLAS compete, and may give up equal tokens.  [default: exact]",
    ),
    option("--preset", PATH, help="These options as TOML."),
)
