"""A bundle's source: the settings, tokenizer and weights from which all else is derived."""

import contextlib
import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from graphs import host
from graphs.backends import Progress
from graphs.bundle.upgrade import FORMAT_VERSION, upgrade
from graphs.checkpoints.text_settings import TextSettings
from graphs.checkpoints.tokenizer import TOKENIZER
from graphs.errors import UserError
from graphs.models.quantize import Stored, float_type
from graphs.models.weights import WeightSource
from graphs.spec import Spec
from graphs.storage import (
    FileEntry,
    check_files,
    describe_file,
    digest,
    hash_file,
    list_files,
    reading_record,
    write_record,
)

MANIFEST = "manifest.json"
RELEASE = "release.json"  # a bundle that has one is a release, and is never written to
RELEASE_ID = "release.id"  # the hash of that file's bytes
ENTRIES = {MANIFEST, "source", "derived", "measured"}
_STORED_TYPES = {"F16": "<f2", "F32": "<f4", "I8": "i1", "U8": "u1"}
_SHARD_COPIES = 4  # that converting one may hold at a time, at most
_REMEDY = "copy the bundle again, or delete it and run `engine build`"


class Source(msgspec.Struct, frozen=True):
    backend: str
    spec: Spec
    text: TextSettings
    files: dict[str, FileEntry]  # under source/


class Hashes(msgspec.Struct, frozen=True):
    """Parts of the id, so that two bundles can be told apart by what differs."""

    target_weights: str
    target_config: str
    draft_weights: str | None
    tokenizer: str
    buckets: str


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    id: str  # the hash of `source`, as it was written
    built_by: str
    hashes: Hashes
    source: Source

    @property
    def arithmetic(self) -> tuple[object, ...]:
        """All that decides the logits. The drafter and the sizes change only the speed."""
        hashes, spec = self.hashes, self.source.spec
        target = hashes.target_weights, hashes.target_config
        return *target, self.source.backend, spec.activation_bits, spec.kv


def engine_version() -> str:
    try:
        return metadata.version("draftgraph")
    except metadata.PackageNotFoundError:
        return "checkout"


def _shard(weight: str) -> str:
    """One file to a layer, so that neither writing nor reading holds a model in memory."""
    role, part = weight.split(".")[:2]
    return f"{role}/{f'layer-{int(part):03}' if part.isdigit() else part}.safetensors"


def is_bundle(path: Path) -> bool:
    """A model's folder may have a manifest of its own."""
    has_manifest = (path / MANIFEST).is_file() and not (path / "config.json").is_file()
    return has_manifest or (path / "source" / TOKENIZER).is_file()


def is_release(path: Path) -> bool:
    """One that has lost its manifest is still no bundle."""
    return (path / RELEASE).is_file() or (path / RELEASE_ID).is_file()


class Bundle:
    def __init__(self, path: Path) -> None:
        if not is_bundle(path):
            state = f"has no {MANIFEST}" if path.exists() else "does not exist"
            raise UserError(f"{path} is not a bundle: it {state}. `engine build` makes one.")
        self.path, self.source_folder = path, path / "source"
        with reading_record(path / MANIFEST, FORMAT_VERSION, _REMEDY) as fields:
            found = digest(fields.get("source"))
            self.written = upgrade(fields)
            self.manifest = msgspec.convert(fields, Manifest)
        if found != self.manifest.id:
            raise UserError(f"{path / MANIFEST} has changed since it was written; {_REMEDY}")
        self.spec, self.text = self.manifest.source.spec, self.manifest.source.text
        check_files(self.source_folder, self.manifest.source.files, _REMEDY, hashes=False)

    @property
    def is_release(self) -> bool:
        return is_release(self.path)

    @property
    def manifest_hash(self) -> str:
        """By which a profile knows it. An upgrade does not change it."""
        return digest(self.written)

    @functools.cached_property
    def tokenizer_json(self) -> str:
        """Read once and checked, since another bundle may later be built at this path."""
        data = (path := self.source_folder / TOKENIZER).read_bytes()
        if hashlib.sha256(data).hexdigest() != self.manifest.hashes.tokenizer:
            raise UserError(f"{path} has changed since it was written; {_REMEDY}")
        return data.decode()

    def require_id(self, wanted: str) -> None:
        """`wanted` is a bundle's id, or a release's."""
        found = {self.manifest.id, *map(hash_file, self.path.glob(RELEASE))}
        if wanted not in found:
            raise UserError(
                f"{self.path} no longer holds {wanted[:12]}; put that back, or start the server "
                "again to serve what is there now"
            )

    def verify(self) -> None:
        """Finds any changed byte of the source."""
        check_files(self.source_folder, self.manifest.source.files, _REMEDY, hashes=True)

    def weight(self, name: str) -> Stored:
        path, scales = self.source_folder / _shard(name), f"{name}.scales"
        try:
            tensors = _map_tensors(path)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); {_REMEDY}") from error
        return Stored(tensors[name], tensors.get(scales))


def _map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Views of a shard. The library would copy them, on one thread, which slows a GPU's start."""
    with safe_open(path, "np"):  # it checks the header against the file
        contents = np.asarray(np.memmap(path, np.uint8, "c"))
    body = 8 + int(contents[:8].view("<u8")[0])
    return {
        name: contents[body:][slice(*entry["data_offsets"])]
        .view(float_type("bf16") if entry["dtype"] == "BF16" else _STORED_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in msgspec.json.decode(contents[8:body].tobytes()).items()
    }


def write_weights(
    folder: Path, spec: Spec, weights: WeightSource, progress: Progress, threads: int = 1
) -> dict[str, FileEntry]:
    """Returns what it wrote. Shards are hashed meanwhile, as converting leaves cores idle."""

    def write(shard: str, names: Iterable[str]) -> int:
        tensors = {}
        for name in names:
            tensors[name], scales = weights(name)
            if scales is not None:
                tensors[f"{name}.scales"] = scales
        _save_tensors(tensors, path := folder / "source" / shard)
        entries[shard] = hashers.submit(describe_file, path)
        return sum(tensor.nbytes for tensor in tensors.values())

    entries: dict[str, Future[FileEntry]] = {}
    with _pool(threads) as hashers:
        for role, model in spec.models.items():
            shards: dict[str, dict[str, int]] = defaultdict(dict)
            for name, weight in model.weights(role).items():
                shards[_shard(name)][name] = weight.nbytes
            (folder / "source" / role).mkdir(parents=True)
            sizes = [sum(shard.values()) for shard in shards.values()]
            room = host.free_memory() // (_SHARD_COPIES * max(sizes, default=1))
            with _pool(max(1, min(threads, room))) as writers:
                for done in itertools.accumulate(writers.map(write, shards, shards.values())):
                    progress(f"Storing the {role} as {model.format}", done, sum(sizes))
        return {shard: entry.result() for shard, entry in entries.items()}


@contextlib.contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """After an error or an interruption, it begins nothing more."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _save_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library leaves a file that only its owner may read
    try:
        safetensors.numpy.save_file(tensors, path)
        path.chmod(mode)
    except SafetensorError:
        # Slower by two copies, but a full disk is then an OSError like any other.
        path.write_bytes(safetensors.numpy.save(tensors))


def seal(
    folder: Path, backend: str, spec: Spec, text: TextSettings, known: Mapping[str, FileEntry] = {}
) -> Bundle:
    """Writes the manifest over what is in the source folder. `known` files are not read."""
    files = list_files(folder / "source", known)
    source = Source(backend, spec, text, files)

    def of_weights(role: str) -> str:
        return digest({name: entry for name, entry in files.items() if name.startswith(role + "/")})

    hashes = Hashes(
        target_weights=of_weights("target"),
        target_config=digest(spec.target.architecture),
        draft_weights=of_weights("draft") if spec.draft else None,
        tokenizer=files[TOKENIZER].sha256,
        buckets=digest([[one[:3] for one in spec.buckets], spec.chunks, spec.max_context]),
    )
    manifest = Manifest(FORMAT_VERSION, digest(source), engine_version(), hashes, source)
    write_record(folder / MANIFEST, manifest)
    return Bundle(folder)
