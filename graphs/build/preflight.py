"""Finds what would stop a GPU's build before anything is downloaded, compiled or tuned."""

from graphs.backends import Backend, GpuBackend, Recipe, get_backend
from graphs.build import profiler, selfcheck
from graphs.errors import UserError
from graphs.memory import all_weights, pool_bytes, working_bytes
from graphs.program.buffers import pages_for
from graphs.rig import rig_pages
from graphs.spec import Spec


def require(backend: Backend, spec: Spec, target: str, runs_here: bool = True) -> int:
    """Returns the bytes of scratch that a device will take."""
    if not isinstance(backend, GpuBackend):
        return 0
    backend.require_tools(spec, target, runs_here)
    scratch = backend.scratch_bytes(spec, target)  # it also refuses shapes too large for kernels
    if runs_here:
        tokens = max(selfcheck.CHECK_TOKENS, profiler.PROFILE_TOKENS)
        trial_pages = max(rig_pages(spec, tokens), backend.tuning_pages(spec))
        _require_memory(spec, scratch, trial_pages, backend.free_memory())
        get_backend("reference")  # the check needs it
    return scratch


def spare_memory(backend: Backend, recipe: Recipe) -> int:
    """The bytes that are free for weights, buffers and pools."""
    if not isinstance(backend, GpuBackend):
        return backend.free_memory()
    return backend.free_memory() - backend.scratch_bytes(recipe.spec, recipe.target, recipe.folder)


def _require_memory(spec: Spec, scratch: int, trial_pages: int, free: int) -> None:
    weights = sum(weight.nbytes for weight in all_weights(spec).values())
    working, context_pages = working_bytes(spec) + scratch, pages_for(spec.max_context)
    pool = pool_bytes(spec, max(trial_pages, context_pages))
    if weights + working + pool <= free:
        return
    if trial_pages > context_pages:
        purpose, flags = f"to tune and check {spec.slots} slots", "--batch or --prefill"
    else:
        purpose, flags = f"for one context of {spec.max_context:,} tokens", "--max-context"
    if weights + working > free:
        flags = "--batch, --k, --prefill or --max-context"
    remedy = "choose a smaller model or smaller --weights" if weights > free else f"lower {flags}"
    raise UserError(
        f"the GPU has {_size(free)} of memory free, and this model needs "
        f"{_size(weights + working + pool)}: {_size(weights)} of weights, {_size(working)} of "
        f"buffers and scratch, and {_size(pool)} of KV {purpose}. Stop other programs that use "
        f"the GPU, or {remedy}"
    )


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
