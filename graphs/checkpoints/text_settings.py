"""What a checkpoint says about text: its chat template, end tokens and sampling defaults."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer

from graphs.checkpoints.tokenizer import named_tokens, read_optional, tokenizer_settings
from graphs.errors import UserError
from graphs.textfiles import read_json_object, read_text


class Defaults(msgspec.Struct, frozen=True):
    """From generation_config.json. None means that it says nothing."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class TextSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    chat_template: str | None
    special_tokens: dict[str, str]  # the template's variables, such as bos_token
    eos_tokens: tuple[int, ...]
    defaults: Defaults
    tool_template: str | None = None  # for a chat in which tools are offered


def read_text_settings(folder: Path, tokenizer: Tokenizer, vocab: int) -> TextSettings:
    generation, config = (
        read_optional(folder / f"{name}.json") for name in ("generation_config", "config")
    )
    described = tokenizer_settings(folder)
    special = named_tokens(described)
    listed = generation.get("eos_token_id")
    listed = config.get("eos_token_id") if listed is None else listed
    ends = [*(listed if isinstance(listed, list) else [listed])]
    ends.append(tokenizer.token_to_id(special.get("eos_token", "")))
    templates = _chat_templates(folder, described.get("chat_template"))
    fields = {
        "chat_template": templates.get("default"),
        "tool_template": templates.get("tool_use"),
        "special_tokens": special,
        "eos_tokens": sorted({end for end in ends if isinstance(end, int) and 0 <= end < vocab}),
        "defaults": generation,
    }
    try:
        return msgspec.convert(fields, TextSettings)
    except msgspec.ValidationError as error:
        raise UserError(f"{folder}: a generation or tokenizer setting is wrong: {error}") from error


def read_chat_template(path: Path) -> str:
    """A file of Jinja, or of JSON with the key `chat_template`, as a tokenizer's config is."""
    if path.suffix.lower() == ".json":
        source = _by_name(read_json_object(path).get("chat_template")).get("default")
    else:
        source = read_text(path)
    if not (isinstance(source, str) and "messages" in source and "{" in source):
        raise UserError(f"{path} holds no chat template, which is Jinja that reads `messages`")
    return source


def with_template(text: TextSettings, source: str) -> TextSettings:
    """It serves chats with tools too, as one that is given to transformers does."""
    return replace(text, chat_template=source, tool_template=None)


def _chat_templates(folder: Path, inline: Any) -> dict[str, Any]:
    """By name. As in transformers, files of their own take the place of those in the config."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (usual := folder / "chat_template.jinja").exists():
        paths["default"] = usual
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    return _by_name(inline or read_optional(folder / "chat_template.json").get("chat_template"))


def _by_name(inline: Any) -> dict[str, Any]:
    if isinstance(inline, list):
        return {
            str(one.get("name")): one.get("template") for one in inline if isinstance(one, dict)
        }
    return inline if isinstance(inline, dict) else {"default": inline}
