"""`engine build`: from checkpoints to a bundle that is ready to serve."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from graphs import host
from graphs.backends import Progress, get_backend, no_progress
from graphs.build import preflight
from graphs.build.early import is_worth_it
from graphs.build.options import BuildOptions, make_spec
from graphs.build.prepared import pool_pages, prepare
from graphs.bundle import source as bundles
from graphs.bundle.derived import ensure_derived, origin_here
from graphs.bundle.inputs import Input, write_inputs
from graphs.bundle.integrity import trust_source
from graphs.bundle.source import Bundle
from graphs.checkpoints.checkpoint import Checkpoint, describe
from graphs.checkpoints.hub import find_adapter, find_checkpoint
from graphs.checkpoints.lora import Adapter
from graphs.checkpoints.pairing import Pairing, Vocabulary, pair
from graphs.checkpoints.text_settings import read_text_settings, with_template
from graphs.checkpoints.tokenizer import TOKENIZER, named_tokens, read_tokenizer, tokenizer_settings
from graphs.drafters.bridge import Bridge
from graphs.drafters.draft_model import DraftModel
from graphs.errors import UserError
from graphs.memory import all_weights, weight_bytes
from graphs.models.model import Model
from graphs.models.quantize import GROUPS, Stored
from graphs.models.weights import head_weight
from graphs.program.buckets import Role
from graphs.spec import Spec
from graphs.storage import require_space, require_writable, staged_folder

Calibrate = Callable[[Bundle, int, Progress], None]


class Build:
    """A build that has been checked as far as it can be with no download of weights.

    Until `write` has fetched them, `spec` takes their precision to be the least that it can be.
    """

    def __init__(self, model: str, options: BuildOptions) -> None:
        self.options, self.backend_name = options, options.backend_name()
        self.backend = get_backend(self.backend_name)
        self.target = self.backend.target(options.arch)
        template = options.own_template()
        self.adapter = Adapter(find_adapter(options.lora)) if options.lora else None
        self.locations = {
            role: find_checkpoint(name, options.revision if role == "target" else None)
            for role, name in options.names(model).items()
        }
        self.described: dict[Role, Model] = {
            "target": describe(self.locations["target"], adapter=self.adapter)
        }
        if "draft" in self.locations:
            self.described["draft"] = describe(self.locations["draft"], self.described["target"])
        ours = self._vocabulary("target")
        self.tokenizer = ours.tokenizer
        self.text = read_text_settings(self.locations["target"].folder, self.tokenizer, ours.size)
        if template:
            self.text = with_template(self.text, template)
        self.pairing: Pairing | None = None
        if isinstance(self.described.get("draft"), DraftModel):  # a head has no tokenizer
            self.pairing = pair(ours, self._vocabulary("draft"))
        self.checkpoints: dict[Role, Checkpoint] = {}
        self.spec = self._open(download=False)

    @property
    def runs_here(self) -> bool:
        return self.backend.machine() is not None and self.backend.target(None) == self.target

    @property
    def conversions(self) -> list[str]:
        """What `write` did to tensors that were quantised, or that the adapter changed."""
        checkpoints = reversed(self.checkpoints.items())
        return [f"{role}: {line}" for role, one in checkpoints for line in one.conversions.lines()]

    def adapter_revision(self, role: Role) -> str | None:
        return self.adapter.location.revision if self.adapter and role == "target" else None

    def write(
        self,
        out: Path,
        threads: int,
        progress: Progress = no_progress,
        calibrate: Calibrate | None = None,
        early: bool = False,
    ) -> Bundle:
        """An earlier bundle at `out` stands until all is done, the calibration too.

        One for an `early` start is left unmeasured, if that is worth it.
        """
        out = out.resolve()
        refuse_to_overwrite(out)
        with staged_folder(out, replace=True) as stage:
            self._require_room(out.parent)
            if self.checkpoints.keys() != self.locations.keys():
                self.spec = self._open(download=True)
                self._require_room(out.parent)
            bundle = self._store(stage, threads, progress)
            if self.runs_here and not (early and is_worth_it(self.backend_name, self.spec)):
                prepare(bundle, threads, progress)
                if calibrate:
                    calibrate(bundle, threads, progress)
            else:
                ensure_derived(bundle, origin_here(bundle, self.options.arch), progress)
            refuse_to_overwrite(out)  # something may have been put there meanwhile
        return Bundle(out)

    def require_memory(self, kv_tokens: int | None = None) -> None:
        scratch = preflight.require(self.backend, self.spec, self.target, self.runs_here)
        if self.runs_here:
            pool_pages(self.spec, self.backend.free_memory() - scratch, kv_tokens)
        # Weights pass through the host one at a time, each as it is read and as it is stored.
        needed = 2 * max(weight.nbytes for weight in all_weights(self.spec).values())
        if needed > (free := host.free_memory()):
            raise UserError(
                f"converting the largest weight takes {needed / 1e6:,.0f} MB of the host's "
                f"memory, and {free / 1e6:,.0f} MB are free"
            )

    def _vocabulary(self, role: Role) -> Vocabulary:
        folder, size = self.locations[role].folder, self.described[role].architecture.vocab
        return Vocabulary(read_tokenizer(folder), named_tokens(tokenizer_settings(folder)), size)

    def _open(self, download: bool) -> Spec:
        # The draft first: it is the smaller, so a fault in it costs less.
        for role, location in reversed(self.locations.items()):
            target = self.described["target"] if role == "draft" else None
            adapter = None if target else self.adapter
            whole = location.is_whole and (adapter is None or adapter.location.is_whole)
            if role not in self.checkpoints and (download or whole):
                self.checkpoints[role] = Checkpoint(location, target, adapter)
        spec = make_spec(self.options, *self._models().values())
        if spec.draft and spec.draft.keyword and "target" in self.checkpoints:
            self.checkpoints["target"].check(spec.draft.tensors().values())
        return spec

    def _models(self) -> dict[Role, Model]:
        """In their checkpoints' formats."""
        models = self.described | {role: one.model for role, one in self.checkpoints.items()}
        if self.pairing:
            own = models["draft"]
            head = own.formats.get(head_weight(own.architecture))
            formats = own.formats | ({"head": head} if head else {})
            models["draft"] = replace(Bridge.over(own, len(self.pairing.outputs)), formats=formats)
        return models

    def _require_room(self, folder: Path) -> None:
        """For what we can foresee, which is never more than what is needed."""
        self.require_memory()
        weights = all_weights(self.spec).values()
        # The cuda back end reorders integer weights, and keeps them again in its derived set.
        copied = GROUPS.keys() if self.backend_name == "cuda" else ()
        sizes = [(folder, sum(one.nbytes * (1 + (one.format in copied)) for one in weights))]
        for role, location in self.locations.items():
            if not location.is_whole:
                missing = weight_bytes(role, self.described[role]) - location.fetched_bytes
                sizes.append((location.folder, max(0, missing)))
        require_space(sizes)

    def _store(self, stage: Path, threads: int, progress: Progress) -> Bundle:
        weights = all_weights(self.spec)
        checkpoints = {str(role): one for role, one in self.checkpoints.items()}

        def fetch(name: str) -> Stored:
            checkpoint = checkpoints.get(name.partition(".")[0], checkpoints["target"])
            if self.pairing:
                return self.pairing.fetch(checkpoint, name, weights[name])
            return checkpoint.fetch(weights[name])

        shards = bundles.write_weights(stage, self.spec, fetch, progress, threads)
        (stage / "source" / TOKENIZER).write_bytes(self.tokenizer.to_str().encode())
        inputs = {
            role: Input(
                self.locations[role].revision,
                model.format,
                model.formats,
                self.adapter_revision(role),
                self.checkpoints[role].conversions.lines(),
                self.options.revision if role == "target" else None,
                role == "target" and bool(self.options.chat_template),
            )
            for role, model in self._models().items()
        }
        write_inputs(stage, inputs)
        bundle = bundles.seal(stage, self.backend_name, self.spec, self.text, shards)
        trust_source(bundle)
        return bundle


def refuse_to_overwrite(out: Path) -> None:
    """Only a bundle is ever replaced, and only one that holds nothing of the user's."""
    if os.path.ismount(out):
        raise UserError(f"{out} is a mount point, which cannot be replaced; name a folder in it")
    require_writable(out)
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file; choose another output")
    names = {path.name for path in out.iterdir()}
    ours = bundles.ENTRIES if (out / "source" / TOKENIZER).exists() else set()
    if others := sorted(names - ours):
        raise UserError(
            f"{out} holds {others[0]}, which is no part of a bundle; move it or choose another -o"
        )
