"""Everything that is known about a bundle, gathered without loading it."""

import msgspec

from graphs import prepared
from graphs.buffers import page_bytes, pages_for, working_bytes
from graphs.bundle import Bundle, Manifest
from graphs.derived import Origin, homes, open_derived
from graphs.storage import read_record
from graphs.weights import weight_bytes
from plugins.records import PAGE


class Memory(msgspec.Struct):
    """In bytes."""

    weights: dict[str, int]
    buffers: int
    kv_per_token: int
    kv_per_context: int


class Overview(msgspec.Struct):
    manifest: Manifest
    memory: Memory
    derived: list[Origin]
    checks: list[prepared.Check]
    profiles: list[prepared.Profile]


def gather(bundle: Bundle, verify: bool = False) -> Overview:
    spec, remedy = bundle.spec, "delete it to have it measured again"
    if verify:
        bundle.verify()
    memory = Memory(
        weights={role: weight_bytes(role, model) for role, model in spec.models.items()},
        buffers=working_bytes(spec),
        kv_per_token=page_bytes(spec) // PAGE,
        kv_per_context=page_bytes(spec) * pages_for(spec.max_context),
    )
    overview = Overview(bundle.manifest, memory, [], [], [])
    for home in homes(bundle):
        for folder in sorted(home.glob("derived/[!.]*")):
            overview.derived.append(open_derived(folder, hashes=verify).origin)
        for path in sorted(home.glob("measured/*/check-*.json")):
            overview.checks.append(
                read_record(path, prepared.Check, prepared.FORMAT_VERSION, remedy)
            )
        for path in sorted(home.glob("measured/*/profile-*.json")):
            overview.profiles.append(
                read_record(path, prepared.Profile, prepared.FORMAT_VERSION, remedy)
            )
    return overview
