"""Puts made-up models on a back end, and on the reference beside it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from graphs.backends import Recipe, Tuning, get_backend, no_progress
from graphs.build.prepared import open_rig
from graphs.models.weights import WeightSource
from graphs.programs import all_programs
from graphs.rig import Rig
from graphs.spec import Spec
from graphs.storage import staged_folder


class Subject(NamedTuple):
    name: str
    spec: Spec
    weights: Callable[[Spec], WeightSource]


class Harness:
    def __init__(
        self, backend: str, folder: Path, threads: int, tuning: Tuning | None = None
    ) -> None:
        self.name, self.backend = backend, get_backend(backend)
        self.folder, self.threads, self._tuning = folder, threads, tuning

    def recipe(self, subject: Subject) -> Recipe:
        """Derived once for all the harnesses that share a folder."""
        spec, folder = subject.spec, self.folder / subject.name
        target = self.backend.target(None)
        recipe = Recipe(spec, all_programs(spec), subject.weights(spec), target, folder)
        if not folder.exists():
            with staged_folder(folder, replace=False) as stage:
                self.backend.derive(recipe._replace(folder=stage), no_progress)
        return recipe

    def rig(self, subject: Subject, tokens: int = 0) -> contextlib.AbstractContextManager[Rig]:
        recipe, tokens = self.recipe(subject), tokens or subject.spec.max_context
        return open_rig(self.backend, recipe, tokens, self.threads, self._tuning)

    @contextlib.contextmanager
    def with_oracle(self, subject: Subject, tokens: int = 0) -> Iterator[tuple[Rig, Rig]]:
        reference, tokens = get_backend("reference"), tokens or subject.spec.max_context
        with (
            self.rig(subject, tokens) as rig,
            open_rig(reference, self.recipe(subject), tokens, 1) as oracle,
        ):
            yield rig, oracle
