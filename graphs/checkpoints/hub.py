"""Finds a checkpoint's folder, downloading from Hugging Face only the files that we read."""

import contextlib
import glob
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from graphs.checkpoints.gguf.architectures import spelling_of
from graphs.checkpoints.gguf.folder import SUFFIX, parts_of, small_files
from graphs.errors import UserError
from graphs.storage import stamp
from graphs.textfiles import read_json_object

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_WHOLE = (SINGLE, "medusa_lm_head.safetensors")  # the names of a file that has all tensors
LOCAL = "folder-"  # begins the revision of what is not from the hub
_USUAL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
]
# A cache that an earlier release filled lacks these, and must still serve with no network.
_RARER_FILES = ["added_tokens.json", "chat_template.json", "additional_chat_templates/*.jinja"]
_RARER_FILES += ["hf_quant_config.json", "quantize_config.json"]
_SMALL_FILES = _USUAL_FILES + _RARER_FILES


class HubError(UserError):
    """The hub could not be reached, or would not give us a model."""


class Location(NamedTuple):
    """A checkpoint whose small files are at hand. Its weights may not be yet."""

    name: str
    folder: Path
    revision: str  # the hub's commit, or a stamp of a local folder's files
    weights: list[str]  # in the folder. A GGUF file lies elsewhere, and has its whole path
    changed: float | None = None  # when it last changed on the hub, if that is known

    @property
    def is_whole(self) -> bool:
        """Whether there is nothing more to download."""
        present = all((self.folder / name).exists() for name in self.weights)
        return present or self.revision.startswith(LOCAL)

    @property
    def fetched_bytes(self) -> int:
        files = (self.folder / name for name in self.weights)
        return sum(file.stat().st_size for file in files if file.exists())


def find_checkpoint(model: str, ref: str | None = None) -> Location:
    """Fetches no weights, so that a refusal costs no download, unless they hold the config.

    `ref` is a branch, a tag or a commit on the hub.
    """
    folder = Path(model).expanduser()
    if ref and local_revision(model):
        raise UserError(
            f"--revision is for a model on Hugging Face, and {model} is on this machine"
        )
    if model.endswith(SUFFIX) and not folder.is_dir():
        return _find_gguf(model, ref)
    if revision := local_revision(model):
        return Location(model, folder, revision, _weight_files(folder))
    if folder.exists():
        raise UserError(f"{model} is a file; give a .gguf file, or the folder of config.json")
    _require_hub_name(model)
    try:
        return _from_hub(model, ref)
    except HubError as error:
        try:
            folder = _download(model, _USUAL_FILES, revision=ref, local_files_only=True)
        except HubError:
            raise error from error.__cause__
        if not (folder / "config.json").exists():
            raise
        return Location(model, folder, folder.name, _weight_files(folder))


def find_adapter(name: str) -> Location:
    if revision := local_adapter_revision(name):
        return Location(name, Path(name).expanduser(), revision, [_ADAPTER])
    _require_hub_name(name)
    folder = _fetch_or_recall(name, [ADAPTER_CONFIG], lambda info: None)
    return Location(name, folder, folder.name, [_ADAPTER])


def local_adapter_revision(name: str) -> str | None:
    folder = Path(name).expanduser()
    return _stamp([folder / ADAPTER_CONFIG, folder / _ADAPTER]) if folder.is_dir() else None


def local_revision(model: str) -> str | None:
    """Changes with any file that we read, and not with where they lie. None if it is not here."""
    if (folder := Path(model).expanduser()).suffix == SUFFIX and folder.is_file():
        return _stamp([folder.with_name(name) for name in parts_of(folder.name)])
    if not folder.is_dir():
        return None
    small = [path for pattern in _SMALL_FILES for path in sorted(folder.glob(pattern))]
    return _stamp([*small, *(folder / name for name in _weight_files(folder))])


def _stamp(files: list[Path]) -> str:
    return LOCAL + stamp(path for path in files if path.exists())


def _require_hub_name(name: str) -> None:
    if name.startswith(("/", ".", "~")) or name.count("/") != 1:
        raise UserError(f"{name} is neither a folder nor a Hugging Face name (owner/model)")


def _find_gguf(model: str, ref: str | None) -> Location:
    """A file here, or owner/model/file.gguf."""
    if revision := local_revision(model):
        path = Path(model).expanduser().absolute()
        folder, names = path.parent, parts_of(path.name)
    elif model.startswith(("/", ".", "~")) or model.count("/") < 2:
        raise UserError(f"{model} is neither a file nor a Hugging Face one (owner/model/file.gguf)")
    else:
        owner, repository, name = model.split("/", 2)
        names = parts_of(name)
        folder = _fetch_or_recall(f"{owner}/{repository}", names, partial(_check_gguf, names), ref)
    files = [folder / name for name in names]
    return Location(model, small_files(files), revision or folder.name, [*map(str, files)])


def _check_gguf(names: list[str], info: Any) -> None:
    if (offered := _offered(info)) and (missing := set(names) - offered):
        raise UserError(f"{info.id} has no {min(missing)} on Hugging Face{_gguf_hint(info)}")
    # The hub has read one of the repository's files, which may be that of a vision tower.
    if (architecture := (info.gguf or {}).get("architecture", "clip")) != "clip":
        spelling_of(architecture)


def _offered(info: Any) -> set[str]:
    return {one.rfilename for one in info.siblings or ()}


def _gguf_hint(info: Any) -> str:
    names = sorted({parts_of(name)[0] for name in _offered(info) if name.endswith(SUFFIX)})
    return f"; name one of its files as {info.id}/FILE: {', '.join(names)}" if names else ""


def _fetch_or_recall(
    model: str, files: list[str], check: Callable[[Any], None], ref: str | None = None
) -> Path:
    """From the cache, if the hub cannot be reached. `check` sees what the hub knows of it."""
    patterns = [*map(glob.escape, files)]
    try:
        check(_info(model, ref))
        return _download(model, patterns, revision=ref)
    except HubError:
        with contextlib.suppress(HubError):
            folder = _download(model, patterns, revision=ref, local_files_only=True)
            if all((folder / name).exists() for name in files):
                return folder
        raise


def fetch_weights(location: Location) -> None:
    if not location.is_whole:
        _download(location.name, location.weights, revision=location.revision)


def _weight_files(folder: Path) -> list[str]:
    # As in transformers, a whole file comes first: an index may be left from before a merge.
    whole = [name for name in _WHOLE if (folder / name).exists()]
    if whole or not (folder / INDEX).exists():
        return whole[:1] or [SINGLE]
    shards = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise UserError(f"{folder / INDEX} has no usable weight_map")
    return sorted(set(shards.values()))


def _info(model: str, ref: str | None) -> Any:
    hub = _client()
    try:
        # The download asks the same, but would wait for ever on a network that drops packets.
        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
        return hub.model_info(model, revision=ref or "main", timeout=timeout)
    except hub.errors.RevisionNotFoundError as error:
        raise HubError(f"{model} has no branch, tag or commit {ref or 'main'}") from error
    except Exception as error:
        raise HubError(f"{model} {_explain(error)}") from error


def _from_hub(model: str, ref: str | None) -> Location:
    info = _info(model, ref)
    folder, offered = _download(model, _SMALL_FILES, revision=ref), _offered(info)
    changed = info.last_modified and info.last_modified.timestamp()
    found = Location(model, folder, folder.name, _weight_files(folder), changed)
    if not found.is_whole and (whole := [name for name in _WHOLE if name in offered]):
        found = found._replace(weights=whole[:1])
    if offered and (missing := set(found.weights) - offered):
        hint = _gguf_hint(info) or "; we read weights as safetensors or GGUF only"
        raise UserError(f"{model} has no {min(missing)} on Hugging Face{hint}")
    return found


def _client() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub  # slow to import, and serving never needs it
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # A user who set the hub's own variable has chosen, and the hub warns of any other choice.
    if not sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()
    return huggingface_hub


def _download(model: str, files: list[str], **options: Any) -> Path:
    try:
        return Path(_client().snapshot_download(model, allow_patterns=files, **options))
    except Exception as error:  # the hub's client raises its own, its HTTP library's and OSError
        raise HubError(f"{model} {_explain(error)}") from error


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    # The library wraps what went wrong in "not found in the cache".
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.GatedRepoError):
        return "is gated: accept its terms on its Hugging Face page, and run `hf auth login`"
    if isinstance(cause, errors.RepositoryNotFoundError):
        return (
            "is not a folder, and Hugging Face has no such model; "
            "check the name, or run `hf auth login` if it is private"
        )
    reason = (str(cause or error).strip().splitlines() or [type(error).__name__])[0]
    return f"is not whole in the cache, and could not be fetched from Hugging Face: {reason}"
