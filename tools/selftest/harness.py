"""Puts made-up models on a back end, and on the reference beside it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from graphs.backends import Recipe, get_backend, no_progress
from graphs.prepared import open_rig
from graphs.programs import all_programs
from graphs.rig import Rig
from graphs.spec import Spec
from graphs.weights import WeightSource


class Subject(NamedTuple):
    name: str
    spec: Spec
    weights: Callable[[Spec], WeightSource]


class Harness:
    def __init__(self, backend: str, folder: Path, threads: int) -> None:
        self.backend, self.threads = get_backend(backend), threads
        self._folder = folder
        self._recipes: dict[str, Recipe] = {}

    def recipe(self, subject: Subject) -> Recipe:
        if subject.name not in self._recipes:
            spec, folder = subject.spec, self._folder / subject.name
            folder.mkdir(parents=True, exist_ok=True)
            target = self.backend.target(None)
            recipe = Recipe(spec, all_programs(spec), subject.weights(spec), target, folder)
            self.backend.derive(recipe, no_progress)
            self._recipes[subject.name] = recipe
        return self._recipes[subject.name]

    def rig(self, subject: Subject) -> contextlib.AbstractContextManager[Rig]:
        # The last variant is the one that promises equal bits on any hardware.
        recipe, variant = self.recipe(subject), self.backend.VARIANTS[-1]
        return open_rig(self.backend, recipe, subject.spec.max_context, self.threads, variant)

    @contextlib.contextmanager
    def with_oracle(self, subject: Subject) -> Iterator[tuple[Rig, Rig]]:
        reference, tokens = get_backend("reference"), subject.spec.max_context
        with self.rig(subject) as rig, open_rig(reference, self.recipe(subject), tokens, 1) as oracle:
            yield rig, oracle
