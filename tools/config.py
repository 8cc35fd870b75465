"""`--config FILE.toml`: a command's flags, from a file."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

import click

from engine.server.sockets import host_and_port
from graphs.errors import UserError
from graphs.textfiles import read_text
from tools.flags import FILE, Flag

FORMAT_VERSION = 1
_FOLDERS_OR_NAMES = ("bundle", "draft", "lora")  # a name on the hub looks like a relative path


def config_flag(*aliases_of_the_argument: str) -> Flag:
    """The file's values become the defaults, so a flag on the command line wins."""

    def load(context: click.Context, flag: click.Parameter, path: Path | None) -> None:
        if path is not None:
            flags = _by_key(context.command, aliases_of_the_argument)
            del flags["config"]
            context.default_map = _read(context, flags, path)

    return click.option(
        "--config",
        type=FILE,
        metavar="FILE.toml",
        is_eager=True,
        expose_value=False,
        callback=load,
        help="These flags as TOML. Those on the command line win.",
    )


def _by_key(command: click.Command, aliases: tuple[str, ...]) -> dict[str, click.Parameter]:
    flags: dict[str, click.Parameter] = {}
    for one in command.params:
        keys = [*one.opts, *aliases] if isinstance(one, click.Argument) else one.opts
        flags |= {key.lstrip("-"): one for key in keys}
    return flags


def _read(context: click.Context, flags: dict[str, click.Parameter], path: Path) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, value in _parse(path).items():
        if (flag := flags.get(key.replace("_", "-"))) is None:
            raise UserError(f"{path}: {_unknown(key, value, flags)}")
        if (name := str(flag.name)) in defaults:
            raise UserError(f"{path}: `{key}` is set twice, under two names")
        try:
            defaults[name] = _as_typed(flag, value, path.absolute().parent)
            flag.process_value(context, defaults[name])  # now, so that an error names the file
        except (click.BadParameter, UserError) as error:
            raise UserError(f"{path}: `{key}`: {error}") from error
    return defaults


def _parse(path: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not TOML: {error}") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a config") from None
    if (found := written.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"{path} has format version {found!r}, and we read {FORMAT_VERSION}")
    return written


def _unknown(key: str, value: object, flags: dict[str, click.Parameter]) -> str:
    if isinstance(value, dict):
        return f"there is no table [{key}]; every key stands at the top of the file"
    near = difflib.get_close_matches(key.lower().replace("_", "-"), flags, 1)
    advice = f"did you mean `{near[0]}`?" if near else "the keys are the flags in --help"
    return f"there is no key `{key}`; {advice}"


def _as_typed(flag: click.Parameter, value: object, folder: Path) -> object:
    """As text, since click would take 1.5 or `true` for the integer 1."""
    if getattr(flag, "is_flag", False):
        if not isinstance(value, bool):
            raise UserError("it takes true or false, with no quotes")
        return value
    takes_list = flag.multiple or flag.metavar == "N,N"
    values = value if takes_list and isinstance(value, list) else [value]
    if any(type(one) not in (str, int, float) or "\0" in str(one) for one in values):
        raise UserError(f"it takes what {flag.opts[0]} does, not {value!r}")
    texts = [_located(flag, str(one), folder) for one in values]
    return texts if flag.multiple else ",".join(texts)


def _located(flag: click.Parameter, text: str, folder: Path) -> str:
    """A path is taken from the file's folder, as a service has no working directory to speak of."""
    if not text:
        raise UserError("it is empty; leave it out")
    path = folder / os.path.expanduser(text)  # noqa: PTH111, as Path's raises for an unknown user
    if flag.name in _FOLDERS_OR_NAMES:
        is_path = text.startswith((".", "~")) or os.path.lexists(path)
    else:
        is_unix_socket = flag.name == "socket" and not host_and_port(text)
        is_path = is_unix_socket or isinstance(flag.type, click.Path)
    return str(path) if is_path else text
