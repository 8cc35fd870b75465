"""The steps of a self-test, in order. Each returns its figures, or raises."""

import itertools
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from graphs.backends import no_progress
from graphs.build import profiler
from graphs.build.prepared import open_rig
from graphs.build.selfcheck import relative_error
from graphs.bundle.derived import ensure_derived, origin_here
from graphs.bundle.source import Bundle
from graphs.checkpoints.checkpoint import Checkpoint
from graphs.memory import all_weights, pool_bytes, streamed_bytes, with_rope_tables, working_bytes
from graphs.program.buckets import MOST_SCORED
from graphs.rig import ENDLESS, Lane, Rig
from graphs.runner import Piece
from graphs.spec import Spec
from plugins.records import Task
from tools.selftest import families, heads, subjects, suite
from tools.selftest.bundles import Stages, bundle_path, prepared, store
from tools.selftest.extremes import compare_at_extremes
from tools.selftest.harness import Harness, Subject
from tools.selftest.load import time_load
from tools.selftest.report import Skipped
from tools.selftest.rival import time_transformers
from tools.selftest.serving import lengths, replay_ms, time_serving

Figures = dict[str, Any]
Step = Callable[[Harness], Figures | None]

_SLACK_BYTES = 1 << 30  # for modules, graphs, scratch and the allocator's rounding
_NOISE_BYTES = 8 << 20  # free memory is the whole GPU's, and the driver uses some too
_SANITIZER_SECONDS = 90
STORING = "store/"  # begins the names of steps that only do a later step's work on the disk
_UNTIMED = ("checkpoint/", "suite/", "packing/", "extremes/", STORING)
_SANITIZED = [
    suite.a_long_context_and_wide_matrices_agree_with_the_reference,
    suite.filters_keep_what_a_sort_would_keep,
    suite.both_verifiers_pick_the_references_tokens,
    suite.padding_leaves_every_other_page_alone,
    suite.every_packing_gives_the_same_logit_bits,
    suite.a_tree_gives_the_references_tokens_in_as_few_rounds,
]

# TensorRT picks its products' kernels by shape, so it may find no more than `bounded`.
_NEED_EQUAL_BITS = [
    suite.every_bucket_and_chunk_gives_the_same_logit_bits,
    suite.every_packing_gives_the_same_logit_bits,
    suite.a_tap_after_the_last_layer_changes_no_logit_bit,
    suite.a_repaired_draft_has_the_cache_that_a_prefill_gives,
]


class Job(msgspec.Struct, frozen=True):
    """What decides a self-test's steps, and where they run."""

    backend: str
    folder: str
    threads: int
    tiny: bool
    checkpoint: str | None = None

    def command(self, names: list[str]) -> list[str]:
        """Of a worker that runs these steps."""
        job = msgspec.json.encode(self).decode()
        return [sys.executable, "-P", "-m", "tools.selftest.worker", job, *names]


def all_steps(tiny: bool, tensorrt: bool = False, checkpoint: str | None = None) -> dict[str, Step]:
    """The most telling come first, in case time runs out."""

    def built(subject: Subject) -> dict[str, Step]:
        kinds = {"build": _build, "timing": _time}
        return {f"{kind}/{subject.name}": partial(step, subject) for kind, step in kinds.items()}

    served, slices = subjects.served(tiny), subjects.slices(tiny)
    steps: dict[str, Step] = {f"suite/{check.__name__}": check for check in suite.CHECKS}
    left_out = _NEED_EQUAL_BITS + suite.NOT_ON_TENSORRT
    portable = {name: step for name, step in steps.items() if step not in left_out}
    steps["overlap/suite"] = _overlap
    if checkpoint:
        steps["checkpoint/reference"] = partial(_compare_checkpoint, checkpoint)
    packed = [] if tiny else subjects.packed()
    packs = partial(suite.every_packing_gives_the_same_logit_bits, launches=60)
    steps |= {f"packing/{one.name}": partial(packs, subject=one) for one in packed}
    for one in subjects.extreme(tiny):
        steps[f"extremes/{one.name}"] = partial(compare_at_extremes, one)
    quantised = [] if tiny else subjects.quantised()
    steps |= {f"{STORING}{one.name}": partial(_store, one) for one in served}
    steps |= {f"{STORING}{one.name}": partial(_derive, one) for one in quantised}
    for one in served:
        steps |= built(one)
    steps[f"load/{served[-1].name}"] = partial(time_load, served[-1])
    for one in quantised:
        steps[f"timing/{one.name}"] = partial(_time, one, stored=False)
    for one in served:
        steps[f"serving/{one.name}"] = partial(time_serving, one, 1 if tiny else 3)
    steps[f"memory/{served[0].name}"] = partial(_watch_memory, served[0])
    for one in (
        *(heads.tiny_heads()[1:2] if tiny else heads.published_heads()),
        *subjects.variations(tiny),
    ):
        steps |= built(one)
    for one in [] if tiny else map(families.published().__getitem__, families.TIMED):
        steps[f"timing/{one.name}"] = partial(_time, one, stored=False)
    agrees = suite.a_long_context_and_wide_matrices_agree_with_the_reference
    steps |= {f"reference/{one.name}": partial(agrees, subject=one) for one in slices}
    filters = suite.filters_keep_what_a_sort_would_keep
    steps[f"filters/{slices[0].name}"] = partial(filters, subject=slices[0])
    steps["memory/compute-sanitizer"] = _sanitize
    steps |= {f"transformers/{one.name}": partial(time_transformers, one) for one in served}
    for name, step in (portable | built(served[0])).items() if tensorrt else ():
        steps[f"tensorrt/{name}"] = partial(_on_tensorrt, step)
    return steps


def is_brief(name: str) -> bool:
    """Whether a step is among those that should together take under ten minutes."""
    timed = "/llama-" in name and not name.startswith("transformers/")
    return timed or name.startswith((*_UNTIMED, "tensorrt/"))


def is_untimed(name: str) -> bool:
    """Whether a step may share the machine with others."""
    return name.startswith(_UNTIMED)


def _on_tensorrt(step: Step, harness: Harness) -> Figures | None:
    return step(Harness("tensorrt", harness.folder / "tensorrt", harness.threads))


def _compare_checkpoint(name: str, harness: Harness) -> Figures:
    """Scores a text, so that every position is compared: the first has the largest activations."""
    source, logits = Checkpoint(name), []
    size = min(MOST_SCORED, source.model.architecture.context - 1)
    spec = Spec(source.model, None, (1,), (0,), (size,), size + 1)
    weights = with_rope_tables(spec, lambda weight: source.fetch(all_weights(spec)[weight]))
    text = np.random.default_rng(0).integers(spec.vocab, size=size + 1, dtype=np.int32)
    with harness.with_oracle(Subject("checkpoint", spec, lambda _: weights)) as rigs:
        for rig in rigs:
            rig.load(0, text[:1])
            rig.round(spec.mixed(size), [Lane(0, piece=Piece(Task.SCORE, 0, text))])
            logits.append(rig.logits()[0])
    errors = sorted(map(relative_error, *logits))
    figures = {"positions": size, "median_error": errors[size // 2], "worst_error": errors[-1]}
    assert len(errors) == size and errors[-1] <= (harness.backend.TOLERANCE or suite.CLOSE), figures
    return figures


def _overlap(harness: Harness) -> None:
    """The tuner tries dependent launch on one greedy round. This tries it on all else."""
    if harness.name != "cuda" or int(harness.backend.target(None).removeprefix("sm_")) < 90:
        raise Skipped("dependent launch needs the cuda back end, and sm_90 or later")
    for check in suite.CHECKS:
        check(Harness("cuda", harness.folder, harness.threads, {"overlap": "on"}))


def _store(subject: Subject, harness: Harness) -> Figures:
    """All of a build that needs no GPU, so that it can run beside other steps."""
    stages = Stages()
    store(subject, harness)
    stages("Storing", 1, 1)
    bundle = Bundle(bundle_path(harness, subject))
    ensure_derived(bundle, origin_here(bundle), stages)
    return {"stage_seconds": stages.seconds}


def _derive(subject: Subject, harness: Harness) -> None:
    harness.recipe(subject)


def _build(subject: Subject, harness: Harness) -> Figures:
    """Tunes, compares with the reference, and compares the bits of every program."""
    stages = Stages()
    check = prepared(harness, subject, stages).check
    exact = harness.name != "tensorrt" and subject.spec.numerics == "exact"
    assert check.equality.promise == "token-equal" or not exact, check.equality
    # Tiles may round differently. Overlapping launches cannot, but by a race.
    assert not any(site.startswith("overlap:") for site in check.tuning), check.tuning
    found = msgspec.to_builtins(check)
    kept = ("tuning", "equality", "reference_error", "baseline_error")
    return {name: found[name] for name in kept} | {"stage_seconds": stages.seconds}


def _time(subject: Subject, harness: Harness, stored: bool = True) -> Figures:
    """One that would fill the disk is not `stored`. It is tuned and timed, but not checked."""
    spec, tokens = subject.spec, profiler.PROFILE_TOKENS
    ready = prepared(harness, subject) if stored else None
    recipe = ready.recipe if ready else harness.recipe(subject)
    tuning = ready.check.tuning if ready else harness.backend.tune(recipe, no_progress)
    with open_rig(harness.backend, recipe, tokens, harness.threads, tuning) as rig:
        timings = profiler.time_programs(rig, no_progress)
        bandwidth, mixed = rig.device.bandwidth(), dict(_time_mixed(rig))
    plain_seconds = timings[spec.bucket_for(1, 0).name].median_ms / 1000
    streamed = streamed_bytes("target", spec.target) / plain_seconds
    return {
        "weights": "random, so round times are real and nothing follows about acceptance",
        "plain_tokens_per_s": 1 / plain_seconds,
        "plain_gb_per_s": streamed / 1e9,
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "round_ms": {name: round(one.median_ms, 4) for name, one in timings.items()},
        "mixed_ms": mixed,
        **({} if stored else {"tuning": dict(tuning)}),
    }


def _time_mixed(rig: Rig) -> Iterator[tuple[str, float]]:
    """A full piece of a prompt, cached and then scored, while every other slot decodes."""
    spec, others = rig.spec, [Lane(slot) for slot in range(1, rig.spec.slots)]
    text = np.arange(spec.chunk_sizes[-1] + 1, dtype=np.int32) % spec.vocab
    prompt, rounds = text[: lengths(spec)[0]], min(8, spec.max_context // 8)
    for bucket, task in itertools.product(spec.mixed_buckets, (Task.CACHE, Task.SCORE)):
        for slot in range(spec.slots):
            rig.load(slot, prompt, ENDLESS if slot else replace(ENDLESS, logprobs=0))
        size = bucket.prompt if task == Task.CACHE else min(bucket.prompt, MOST_SCORED) + 1
        lanes = [Lane(0, piece=Piece(task, 0, text[:size])), *others]
        yield f"{bucket.name}/{task.name.lower()}", round(replay_ms(rig, bucket, lanes, rounds), 4)


def _watch_memory(subject: Subject, harness: Harness) -> Figures:
    """A device takes about what its buffers declare, and no more once it runs."""
    if harness.name != "cuda":
        raise Skipped("the host's free memory moves for many reasons")
    spec, backend, recipe = subject.spec, harness.backend, prepared(harness, subject).recipe
    before = backend.free_memory()
    with open_rig(backend, recipe, profiler.PROFILE_TOKENS, harness.threads) as rig:
        declared = sum(weight.nbytes for weight in all_weights(spec).values())
        declared += working_bytes(spec) + pool_bytes(spec, rig.runner.pages)
        loaded = before - backend.free_memory()
        profiler.time_programs(rig, no_progress, least_sweeps=1)
        grown = before - backend.free_memory() - loaded
    kept = before - backend.free_memory()
    figures = {"declared": declared, "loaded": loaded, "grown": grown, "kept_after_close": kept}
    assert loaded <= declared + _SLACK_BYTES, figures
    assert grown <= _NOISE_BYTES and kept <= loaded - declared + _NOISE_BYTES, figures
    return figures


def _sanitize(harness: Harness) -> Figures:
    tool = shutil.which("compute-sanitizer")
    # Without the kernel module there is no real GPU for it to attach to.
    if harness.name != "cuda" or not tool or not Path("/dev/nvidiactl").exists():
        raise Skipped("needs the cuda back end, a real GPU and compute-sanitizer")
    names = [f"suite/{check.__name__}" for check in _SANITIZED]
    worker = Job(harness.name, str(harness.folder), harness.threads, tiny=True).command(names)
    # The bindings probe for driver functions, which it would count as errors. We check every call.
    command = [tool, "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "9"]
    run = subprocess.run(
        command + worker, capture_output=True, text=True, timeout=_SANITIZER_SECONDS
    )
    if "Device not supported" in run.stdout + run.stderr:
        raise Skipped("compute-sanitizer cannot attach to this GPU")
    assert run.returncode == 0, (run.stdout + run.stderr)[-3000:]
    return {"checks": names}
