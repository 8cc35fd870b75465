"""What a user asks of a build, by flags or by a preset, and the spec that it comes to."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from graphs.backends import Sized, get_backend, has_nvidia_gpu
from graphs.build.fit import Sizes, fit
from graphs.build.public_drafters import resolve_drafter
from graphs.checkpoints.text_settings import read_chat_template
from graphs.drafters.draft_model import DraftModel
from graphs.drafters.drafter import Drafter
from graphs.errors import UserError
from graphs.models.model import Model
from graphs.models.quantize import GROUPS, Format
from graphs.program.buckets import Role
from graphs.spec import DRAFTERS, ActivationBits, KvFormat, Numerics, Spec
from graphs.textfiles import read_text
from plugins.records import MAX_K

DEFAULT_BATCHES, DEFAULT_CONTEXT = (1, 2, 4, 8), 8192
AnyModel = TypeVar("AnyModel", bound=Model)
_Filled = msgspec.Meta(min_length=1, max_length=16)
_KEYWORDS = {kind.keyword: kind for kind in DRAFTERS if kind.keyword} | {"none": None}


class BuildOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    draft: str | None = None
    lora: str | None = None
    backend: str = "auto"
    arch: str | None = None
    weights: Format | None = None
    draft_weights: Format | None = None
    activation_bits: ActivationBits | None = None
    batch: Annotated[tuple[Annotated[int, msgspec.Meta(ge=1, le=256)], ...], _Filled] | None = None
    k: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, le=MAX_K)], ...], _Filled] = (
        0,
        1,
        2,
        3,
        5,
    )
    prefill: Annotated[tuple[Annotated[int, msgspec.Meta(ge=1, le=8192)], ...], _Filled] | None = (
        None
    )
    max_context: Annotated[int, msgspec.Meta(ge=2)] | None = None
    kv: KvFormat = "fp16"
    numerics: Numerics = "exact"
    tree: tuple[Annotated[int, msgspec.Meta(ge=2, le=2 * MAX_K, multiple_of=2)], ...] = ()
    revision: Annotated[str, msgspec.Meta(min_length=1)] | None = None  # the target's
    chat_template: str | None = None  # a file

    def names(self, model: str) -> dict[Role, str]:
        """Of the checkpoints that a build of `model` reads."""
        if not self.draft or self.draft in _KEYWORDS:
            return {"target": model}
        return {"target": model, "draft": resolve_drafter(model, self.draft)}

    def own_template(self) -> str | None:
        """The text of the one that takes the place of the checkpoint's."""
        return read_chat_template(Path(self.chat_template)) if self.chat_template else None

    def drafter_within(self, target: Model) -> type[Drafter] | None:
        """The kind of drafter, if that needs no checkpoint but the target's."""
        if self.draft:
            return _KEYWORDS.get(self.draft)
        return next((kind for kind in DRAFTERS if kind.comes_with(target)), None)

    def backend_name(self) -> str:
        if self.backend == "auto":
            return "cuda" if self.arch or has_nvidia_gpu() else "cpu"
        if self.arch and self.backend not in ("cuda", "tensorrt"):
            raise UserError(f"--arch names a GPU, which the {self.backend} back end does not use")
        return self.backend


def parse_options(flags: dict[str, Any], preset: Path | None) -> BuildOptions:
    """Flags that were given override the preset."""
    settings: dict[str, Any] = {}
    if preset is not None:
        try:
            written = tomllib.loads(read_text(preset))
            settings = {name.replace("-", "_"): value for name, value in written.items()}
            if template := msgspec.convert(settings, BuildOptions).chat_template:
                settings["chat_template"] = str(preset.parent / template)
        except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
            raise UserError(f"{preset}: {error}") from error
    settings |= {name: value for name, value in flags.items() if value is not None}
    try:
        return msgspec.convert(settings, BuildOptions)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        flag = place.rstrip("`").partition("[")[0].replace("_", "-")
        raise UserError(f"--{flag}: {problem}") from error


def make_spec(options: BuildOptions, target: Model, draft: Model | None = None) -> Spec:
    """The models are as their checkpoints have them."""
    name = options.backend_name()
    backend = get_backend(name)
    target_model = _in_formats(target, options.weights, None, backend.FORMATS)
    draft_model = _drafter(options, target_model, draft)
    if draft_model and draft_model.tensors():
        usual = backend.DRAFT_FORMAT
        draft_model = _in_formats(draft_model, options.draft_weights, usual, backend.FORMATS)
    elif options.draft_weights and draft_model:
        raise UserError(f"--draft {options.draft} has no weights of its own for --draft-weights")
    elif options.draft_weights:
        raise UserError("--draft-weights needs --draft")
    for model in filter(None, (target_model, draft_model)):
        if model.format not in backend.FORMATS:
            raise UserError(
                f"the {name} back end has no {model.format} weights; "
                f"it has {', '.join(backend.FORMATS)}"
            )
    if options.numerics == "fast" and name != "cuda":
        raise UserError(
            f"--numerics fast lets cuBLAS compete, which the {name} back end never uses"
        )
    if options.kv != "fp16":
        _require_fp8_kv(name, options.arch)
    bits = _activation_bits(options.activation_bits, name)

    def make(usual: Sizes) -> Spec:
        return _sized(options, target_model, draft_model, bits, usual)

    if isinstance(backend, Sized):
        return fit(make, backend.card_bytes(options.arch))
    return make(Sizes(DEFAULT_BATCHES, backend.CHUNK_SIZES, DEFAULT_CONTEXT))


def _sized(
    options: BuildOptions,
    target_model: Model,
    draft_model: Drafter | None,
    activation_bits: ActivationBits,
    usual: Sizes,
) -> Spec:
    context = _context(options.max_context, target_model, usual.context)
    trees = _tree_depths(options.tree, draft_model)
    ks = tuple(sorted({*_depths(options.k, draft_model), *trees}))
    if context < (least := ks[-1] + 2):
        raise UserError(
            f"a round at K={ks[-1]} needs a context of {least} tokens, and this one is "
            f"{context}; raise --max-context or lower --k"
        )
    chunk_sizes = {min(size, context) for size in options.prefill or usual.chunk_sizes}
    spec = Spec(
        target=target_model,
        draft=draft_model,
        batches=tuple(sorted(set(options.batch or usual.batches))),
        ks=ks,
        chunk_sizes=tuple(sorted(chunk_sizes)),
        max_context=context,
        numerics=options.numerics,
        trees=trees,
        kv=options.kv,
        activation_bits=activation_bits,
    )
    if unfit := {*trees} - {bucket.k for bucket in spec.tree_buckets}:
        raise UserError(f"--tree {2 * min(unfit)} needs more rows; raise --prefill or --batch")
    return spec


def _require_fp8_kv(backend: str, arch: str | None) -> None:
    if backend not in ("cuda", "reference"):
        raise UserError(f"--kv fp8 is for the cuda back end, and this is {backend}")
    if backend == "cuda" and int((arch := get_backend(backend).target(arch))[3:]) < 89:
        raise UserError(f"--kv fp8 needs sm_89 or later (an RTX 40 or an H100), not {arch}")


def _activation_bits(asked: ActivationBits | None, backend: str) -> ActivationBits:
    if asked and backend != "cpu":
        raise UserError(f"--activation-bits is for the cpu back end, and this is {backend}")
    return asked or (8 if backend == "cpu" else 16)


def _drafter(options: BuildOptions, target: Model, draft: Model | None) -> Drafter | None:
    if draft is not None:
        assert isinstance(draft, Drafter)
        if isinstance(draft, DraftModel):  # a GPU's graph would run every step all the same
            draft = msgspec.structs.replace(draft, halts=options.backend_name() == "cpu")
        return draft.for_target(target)
    kind = options.drafter_within(target)
    return kind.within(target) if kind else None


def _in_formats(
    model: AnyModel, asked: Format | None, usual: Format | None, known: tuple[Format, ...]
) -> AnyModel:
    """Unless another is asked for, a quantised checkpoint keeps each tensor's own, if it can."""
    if not asked and ("fp8" not in known) and "int8" in known:
        model = model.with_format_replaced("fp8", "int8")
    held = {model.format, *model.formats.values()}
    if asked or held.isdisjoint(GROUPS):
        return model.in_format(asked or usual or model.format)
    return model if held <= {*known} else model.in_format("bf16")


def _tree_depths(sizes: tuple[int, ...], draft: Drafter | None) -> tuple[int, ...]:
    """Half of a tree's drafts are a chain."""
    if sizes and draft is None:
        raise UserError("--tree needs --draft")
    if draft and max(sizes, default=0) > 2 * draft.deepest:
        raise UserError(f"--tree is at most {2 * draft.deepest} with {draft.name}")
    return tuple(sorted({size // 2 for size in sizes}))


def _depths(asked: tuple[int, ...], draft: Drafter | None) -> tuple[int, ...]:
    """One that a head was not trained for becomes its deepest."""
    if draft is None:
        return tuple(sorted({0, *asked}))
    usual = draft.usual_depths if asked == BuildOptions().k else ()
    return tuple(sorted({0, *(min(depth, draft.deepest) for depth in (*asked, *usual))}))


def _context(asked: int | None, target: Model, usual: int) -> int:
    """A draft past its own trained context only guesses worse, so that sets no limit."""
    limit = target.architecture.context
    if asked is not None and asked > limit:
        raise UserError(
            f"--max-context is at most {limit}: "
            f"that is the max_position_embeddings of {target.name}"
        )
    return asked or min(usual, limit)
