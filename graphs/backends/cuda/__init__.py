"""The CUDA back end: cubins compiled at build, captured at start into one graph per program."""

import re
from importlib import metadata
from pathlib import Path

import msgspec

from graphs.backends import Progress, Recipe, Tuning
from graphs.backends.cuda import cublas, driver, tuner
from graphs.backends.cuda.compiler import compile_all, find_toolkit
from graphs.backends.cuda.device import CudaDevice
from graphs.backends.cuda.launches import KERNELS_FILE, LAUNCHES_FILE, Scratch
from graphs.backends.cuda.lowering import lower
from graphs.backends.cuda.memory import Memory
from graphs.backends.cuda.packing import padding_bytes, write_packed
from graphs.errors import UserError
from graphs.models.quantize import Format
from graphs.programs import all_programs
from graphs.spec import Spec

FORMATS: tuple[Format, ...] = ("bf16", "fp16", "fp32", "int8", "int4", "fp8")
DRAFT_FORMAT: Format | None = None
CHUNK_SIZES = (16, 64, 256)
# bf16 activations cost about a hundredth; a fault costs tens of them.
TOLERANCE: float | None = 0.08
BASELINE: str | None = None
# For modules, graphs and the allocator's rounding. Under 50 MB at Llama-3.2-1B's shape.
DRIVER_BYTES = 128 << 20
# Of a card that is in another machine.
_LEAST_BYTES, _USUAL_BYTES = {"sm_90": 80 * 10**9, "sm_100": 180 * 10**9}, 24 * 10**9

tune = tuner.tune
tuning_pages = tuner.pool_pages
free_memory = driver.free_memory


def target(arch: str | None) -> str:
    gpu = driver.require_gpu() if arch is None else None
    arch = gpu.arch if gpu else str(arch)
    if not re.fullmatch(r"sm_\d{2,3}", arch):
        raise UserError(f"--arch takes a name such as sm_80, sm_89, sm_90 or sm_120, not {arch!r}")
    if _is_too_old(arch):
        named = f"{arch} ({gpu.name})" if gpu else arch
        raise UserError(
            f"the cuda back end needs sm_80 or later (an A100 or an RTX 30), not {named}; "
            "use `--backend cpu`"
        )
    return arch


def card_bytes(arch: str | None) -> int:
    """All the memory of the GPU that a build is for. What is free would differ from run to run."""
    gpu = driver.find_gpu()
    if gpu and gpu.arch == target(arch):
        return int(driver.call("cuDeviceTotalMem", gpu.handle))
    return _LEAST_BYTES.get(target(arch), _USUAL_BYTES)


def _is_too_old(arch: str) -> bool:
    return int(arch.removeprefix("sm_")) < 80  # it has no bf16 products


def toolchain(target: str) -> str:
    try:
        return f"triton {metadata.version('triton')}"
    except metadata.PackageNotFoundError as error:
        raise UserError(
            "the cuda back end needs triton; run `pip install '.[cuda]'` in the draftgraph checkout"
        ) from error


def machine() -> str | None:
    gpu = driver.find_gpu()
    return gpu.name if gpu and not _is_too_old(gpu.arch) else None


def require_tools(spec: Spec, target: str, runs_here: bool) -> None:
    toolchain(target)
    toolkit = find_toolkit(target)
    if runs_here:
        driver.require_cuda(toolkit, f"what Triton compiles for {target}")
        driver.use_gpu()
        Memory().on_device(1)
        if spec.numerics == "fast":
            cublas.open_library()


def scratch_bytes(spec: Spec, target: str, folder: Path | None = None) -> int:
    if folder is None:
        scratch = lower(spec, all_programs(spec), target)[0].scratch
    else:
        scratch = msgspec.json.decode((folder / LAUNCHES_FILE).read_bytes(), type=Scratch).scratch
    library = cublas.WORKSPACE_BYTES if spec.numerics == "fast" else 0
    return sum(scratch.values()) + padding_bytes(spec) + library + DRIVER_BYTES


def derive(recipe: Recipe, progress: Progress) -> None:
    launches, kernels = lower(recipe.spec, recipe.programs, recipe.target)
    (recipe.folder / LAUNCHES_FILE).write_bytes(msgspec.json.encode(launches))
    compiled = compile_all(kernels, recipe.target, recipe.folder, progress)
    (recipe.folder / KERNELS_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(compiled)))
    write_packed(recipe, progress)


def load(recipe: Recipe, pages: int, threads: int, tuning: Tuning) -> CudaDevice:
    return CudaDevice(recipe, pages, tuning)
