"""What the APIs' bodies have in common. A field that is left over is refused by `Request`."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from engine.server.http.calls import take
from engine.text.chat import Part
from engine.text.errors import RequestError, invalid

Fields = dict[str, Any]
Verbosity = Literal["low", "medium", "high"]


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A part of a body in which an unknown field might change the answer."""


class _Prediction(Strict):
    type: Literal["content"]
    content: str | list[Part]


class _Shared(msgspec.Struct):
    prediction: str | _Prediction | None = None
    return_token_ids: bool = False


def refuse(fields: Fields, *names: str) -> None:
    """`Request` has these, and this route does not."""
    for name in (*names, "id", "prompt_ids", "prompt_logprobs"):
        if name in fields:
            raise invalid(f"this route has no field `{name}`", name)


def ignore(fields: Fields, *names: str) -> None:
    """These cannot change the answer."""
    for name in names:
        fields.pop(name, None)


def allow_only(fields: Fields, values: Mapping[str, Any]) -> None:
    """These are accepted with the one value that we honour anyway."""
    for name in values.keys() & fields.keys():
        if fields.pop(name) != values[name]:
            only = msgspec.json.encode(values[name]).decode()
            raise invalid(f"`{name}` can only be {only} here", name)


def translate_shared(fields: Fields) -> bool:
    """Rewrites what every API takes as `Request` has it, and says if token ids are wanted."""
    shared = take(fields, _Shared)
    given = shared.prediction
    said = given.content if isinstance(given, _Prediction) else given
    # The parts are pieces of one text, so nothing comes between them.
    fields["prediction"] = "".join(x.text or "" for x in said) if isinstance(said, list) else said
    if fields.get("stop") in ("", [""]):
        del fields["stop"]
    if fields.get("top_p") == 0:
        fields["top_p"] = 1e-9  # the APIs allow it, and keep the likeliest token
    return shared.return_token_ids


def tell_template(fields: Fields, **variables: Any) -> None:
    """Those that are not None. What the client gave in `chat_template_kwargs` goes first."""
    ours = {name: value for name, value in variables.items() if value is not None}
    given = fields.get("chat_template_kwargs", {})
    if ours and isinstance(given, dict):
        fields["chat_template_kwargs"] = ours | given


@contextlib.contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """An error names a field as the client's API does. `names` has those by our own."""
    try:
        yield
    except RequestError as error:
        if (ours := error.field) and ours in names:
            error.field = names[ours]
            error.args = (re.sub(rf"`(\$\.)?{ours}\b", rf"`\1{error.field}", str(error)),)
        raise


def as_json(value: Any, field: str) -> bytes:
    try:
        return msgspec.json.encode(value)
    except RecursionError:
        raise invalid(f"`{field}` is nested too deeply", field) from None
