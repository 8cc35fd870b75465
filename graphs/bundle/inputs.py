"""Which checkpoints a bundle was built from, beyond what its manifest says of them."""

from pathlib import Path

import msgspec

from graphs.bundle.source import Bundle
from graphs.models.quantize import Format
from graphs.program.buckets import Role
from graphs.storage import read_record, write_record

FORMAT_VERSION = 1
_FILE = Path("measured", "inputs.json")  # not in the manifest, whose id follows the contents alone


class Input(msgspec.Struct, frozen=True, omit_defaults=True):
    revision: str
    format: Format  # the checkpoint's own, as are the next
    formats: dict[str, Format] = {}
    adapter: str | None = None  # the revision of the one that was merged
    conversions: list[str] = []  # as the build told them
    ref: str | None = None  # what --revision said
    own_template: bool = False  # whether --chat-template took the place of the checkpoint's


class _Inputs(msgspec.Struct, frozen=True):
    format_version: int
    models: dict[Role, Input]


def write_inputs(folder: Path, models: dict[Role, Input]) -> None:
    write_record(folder / _FILE, _Inputs(FORMAT_VERSION, models))


def read_inputs(bundle: Bundle) -> dict[Role, Input]:
    """Empty for a bundle of an earlier release."""
    if not (path := bundle.path / _FILE).exists():
        return {}
    return read_record(path, _Inputs, FORMAT_VERSION, "delete it").models
