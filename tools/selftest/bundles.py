"""Real bundles of made-up models, so that a step runs what a user's build and server run."""

import time
from collections import defaultdict
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from graphs.backends import no_progress
from graphs.build.prepared import Prepared, prepare
from graphs.bundle.source import Bundle, seal, write_weights
from graphs.checkpoints.text_settings import Defaults, TextSettings
from graphs.checkpoints.tokenizer import TOKENIZER
from graphs.storage import staged_folder
from tools.selftest.harness import Harness, Subject


class Stages:
    """A progress callback that keeps the seconds that each stage took."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        before, self._last = self._last, time.monotonic()
        self.seconds[stage] = round(self.seconds[stage] + self._last - before, 3)


def bundle_path(harness: Harness, subject: Subject) -> Path:
    return harness.folder / f"{subject.name}.bundle"


def store(subject: Subject, harness: Harness) -> None:
    """Writes a bundle's source, unless it is there."""
    path, spec = bundle_path(harness, subject), subject.spec
    if path.exists():
        return
    with staged_folder(path, replace=False) as stage:
        written = write_weights(stage, spec, subject.weights(spec), no_progress, harness.threads)
        words = {f"w{token}": token for token in range(spec.vocab)}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(stage / "source" / TOKENIZER))
        seal(stage, harness.name, spec, TextSettings(None, {}, (), Defaults()), written)


def prepared(harness: Harness, subject: Subject, stages: Stages | None = None) -> Prepared:
    """Built once for all the harnesses that share a folder."""
    path, stages = bundle_path(harness, subject), stages or Stages()
    unfinished = path.with_suffix(".unfinished")
    assert not unfinished.exists(), "its build failed or ran out of time, and is not tried again"
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    unfinished.touch()
    store(subject, harness)
    stages("Storing", 1, 1)
    ready = prepare(Bundle(path), harness.threads, stages)
    unfinished.unlink()
    return ready
