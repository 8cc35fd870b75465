"""What every back end offers, and how one is found by name.

A back end is a module with the functions of `Backend`. Nothing above this package knows which
one runs.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import plugins
from graphs.device import Device
from graphs.errors import UserError, warn
from graphs.models.quantize import Format
from graphs.models.weights import WeightSource
from graphs.program.ops import Program
from graphs.spec import Spec
from graphs.storage import hash_code

NAMES = ("cpu", "cuda", "tensorrt", "reference")
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_DRIVER_FAULTS = {
    802: "the system is not ready; start nvidia-fabricmanager",
    803: "its library and its kernel module are of different versions; reboot after an update",
    804: "this GPU has no forward compatibility; remove cuda-compat, or update the driver",
}

# Told the name of a stage, how many of its parts are done, and how many there are.
Progress = Callable[[str, int, int], None]


# What a back end found fastest on a machine: a choice for each of its sites. A site that is left
# out gets the default, and the defaults give equal bits on any hardware.
Tuning = Mapping[str, str]
OTHER_BITS = ": refused for other bits"  # after a site, in the record of a tuning
_Item = TypeVar("_Item")
_warn_once = functools.cache(warn)


def no_progress(stage: str, done: int, total: int) -> None:
    pass


class Recipe(NamedTuple):
    """What a back end is given to derive from, and again to load."""

    spec: Spec
    programs: dict[str, Program]
    weights: WeightSource
    target: str  # the kind of hardware, as `Backend.target` names it
    folder: Path  # of the derived set


class Backend(Protocol):
    FORMATS: tuple[Format, ...]
    DRAFT_FORMAT: Format | None  # None keeps the checkpoint's
    CHUNK_SIZES: tuple[int, ...]
    TOLERANCE: float | None  # on logits, if the build must compare it with the reference
    BASELINE: str | None  # a back end that loads the same derived set, to compare and time beside

    def target(self, arch: str | None) -> str:
        """The kind of hardware to derive for: `arch`, or else this machine's."""

    def toolchain(self, target: str) -> str:
        """The versions of outside code that shape a derived set."""

    def machine(self) -> str | None:
        """The processor that would run it here, or None if there is none."""

    def free_memory(self) -> int: ...

    def derive(self, recipe: Recipe, progress: Progress) -> None:
        """Writes into the recipe's folder all that `load` will need."""

    def tune(self, recipe: Recipe, progress: Progress) -> Tuning:
        """Times, on this machine, the alternatives that `derive` prepared."""

    def load(self, recipe: Recipe, pages: int, threads: int, tuning: Tuning) -> Device: ...


@runtime_checkable
class GpuBackend(Protocol):
    """What a back end offers besides, if it has a compiler, a driver and memory of its own."""

    def require_tools(self, spec: Spec, target: str, runs_here: bool) -> None:
        """Refuses now what a missing or old library would stop only after the slow work."""

    def scratch_bytes(self, spec: Spec, target: str, folder: Path | None = None) -> int:
        """What a device takes beyond weights, buffers and pools. A derived set tells it sooner."""

    def tuning_pages(self, spec: Spec) -> int: ...


@runtime_checkable
class Sized(Protocol):
    """A back end whose builds are sized by its memory."""

    def card_bytes(self, arch: str | None) -> int: ...


def is_drafts(name: str) -> bool:
    """Whether a weight, a buffer or a program is the draft model's."""
    return name.startswith(("draft.", "draft-", "prefill-draft-"))


def without_drafts(named: Mapping[str, _Item]) -> dict[str, _Item]:
    return {name: item for name, item in named.items() if not is_drafts(name)}


def kernel_hash(backend: str) -> str:
    kernels = Path(plugins.__file__).parent
    return hash_code([*kernels.iterdir(), *(kernels / backend).iterdir()])


def no_tuning(recipe: Recipe, progress: Progress) -> Tuning:
    return {}


def get_backend(name: str) -> Backend:
    if name not in NAMES:
        raise UserError(f"there is no back end {name!r}; we have {', '.join(NAMES)}")
    try:
        return cast(Backend, importlib.import_module(f"graphs.backends.{name}"))
    except ModuleNotFoundError as error:
        extra = "" if name == "cpu" else f"[{name}]"
        instead = ", or use `--backend cpu`" if name == "cuda" else ""  # `auto` may have chosen it
        raise UserError(
            f"the {name} back end needs {error.name}, which is not installed; "
            f"run `pip install '.{extra}'` in the draftgraph checkout{instead}"
        ) from error


def has_nvidia_gpu() -> bool:
    """A driver that is installed but broken counts as none, which is said once."""
    if fault := driver_fault():
        _warn_once(f"the GPU is not used, as {fault}")
    return _start_driver() == 0


def driver_fault() -> str | None:
    """Why an installed NVIDIA driver does not start."""
    if (status := _start_driver()) in (0, _STUB_LIBRARY, _NO_DEVICE):
        return None
    remedy = _DRIVER_FAULTS.get(status, "see what `nvidia-smi` says")
    return f"the NVIDIA driver does not start (CUDA error {status}): {remedy}"


def _start_driver() -> int:
    """Asks the driver directly, so that the answer does not depend on the `cuda` extra."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    except (OSError, AttributeError):
        return _NO_DEVICE
    return int(status) or (0 if count.value else _NO_DEVICE)
