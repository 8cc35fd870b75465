"""From the arguments of a call to `generate` or `stream`, to its jobs."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from engine.api.front import placed
from engine.text.errors import RequestError, invalid_field
from engine.text.jobs import Job, Jobs
from engine.text.request import Request

Conversation = Sequence[Mapping[str, Any]]
Messages = str | Conversation
Fields = dict[str, Any]


def request_of(fields: Fields) -> Request:
    if isinstance(said := fields["messages"], str):
        fields = fields | {"messages": [{"role": "user", "content": said}]}
    try:
        return msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None


def several(fields: Fields) -> list[Fields] | None:
    """Each prompt with the options, if a list of them was given."""
    # What the items of such a list are. Those of a single prompt are messages or token ids.
    items = {"messages": str | list | tuple, "prompt": str, "prompt_ids": list | tuple}
    for name, kind in items.items():
        if isinstance(given := fields.get(name), list | tuple) and (
            isinstance(given[0], kind) if given else name != "prompt_ids"
        ):
            return [fields | {name: one} for one in given]
    return None


def jobs_of(jobs: Jobs, asked: list[Fields], raises: bool) -> list[Job | RequestError]:
    """All are checked before any runs."""
    made: list[Job | RequestError] = []
    for index, fields in enumerate(asked):
        try:
            made.append(jobs.make(request_of(fields)))
        except RequestError as error:
            if raises:
                raise (placed(error, index) if len(asked) > 1 else error) from None
            made.append(error)
    return made
