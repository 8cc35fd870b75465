"""Reads a checkpoint, and checks that it holds exactly what we will use."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from graphs.checkpoints.conversions import Conversions
from graphs.checkpoints.hub import Location, fetch_weights, find_checkpoint
from graphs.checkpoints.lora import Adapter
from graphs.checkpoints.scheme import KEY, Scheme, read_scheme
from graphs.checkpoints.tensors import ALL, Shape, Tensor, count_rows, row_blocks
from graphs.checkpoints.views import view
from graphs.drafters.draft_model import DraftModel
from graphs.drafters.drafter import Drafter
from graphs.errors import UserError
from graphs.models.family import Config, Family
from graphs.models.model import Model
from graphs.models.origins import Origin, unwrapped
from graphs.models.quantize import GROUPS, Format, Stored, copy_levels, quantize, widest
from graphs.models.weights import Weight
from graphs.spec import DRAFTERS
from graphs.textfiles import read_json_object

_EMBED, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def describe(
    location: Location, target: Model | None = None, adapter: Adapter | None = None
) -> Model:
    """From its config alone, with the least precision that its weights can have.

    With a `target`, it is that model's drafter.
    """
    return _read_config(location, target, adapter)[0]


def full_name(model: str, adapter: str | None) -> str:
    """So that no bundle with an adapter is ever taken for one without."""
    return f"{model}+{adapter}" if adapter else model


def _read_config(
    location: Location, target: Model | None, adapter: Adapter | None
) -> tuple[Model, Scheme, Family]:
    path = location.folder / "config.json"
    name = full_name(location.name, adapter.location.name if adapter else None)
    config = read_json_object(path)
    try:
        scheme = read_scheme(location.folder, config)
        config.pop(KEY, None)
        model = (_drafter_of(config) if target else Model).from_config(name, config)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path}: a setting has a wrong value: {error}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    # A draft model's tensors have its own vocabulary. A head's shape may depend on its target.
    if target and isinstance(model, Drafter) and model.follows:
        model = model.for_target(target)
    return replace(model, format="int4" if scheme.method else "bf16"), scheme, model.family(config)


def _drafter_of(config: Config) -> type[Drafter]:
    found = next((kind for kind in DRAFTERS if kind.recognises(config)), None)
    if found is None and (named := config.get("speculators_model_type")):
        raise UserError(f"a head of the kind {named!r} is not supported")
    return found or DraftModel


class Checkpoint:
    def __init__(
        self, source: str | Location, target: Model | None = None, adapter: Adapter | None = None
    ) -> None:
        location = find_checkpoint(source) if isinstance(source, str) else source
        self.name, self.folder = location.name, location.folder
        self.model, self._scheme, self._family = _read_config(location, target, adapter)
        self.conversions = Conversions()  # of what has been fetched
        fetch_weights(location)
        listed = self._scheme.tensors(self.folder, location.weights)
        self._tensors = {unwrapped(name): tensor for name, tensor in listed.items()}
        self._own_name = self._family.tensor_name
        self.model = self.model.with_tensors({n: one.shape for n, one in self._tensors.items()})
        if adapter:
            self._merge(adapter)
        self._settle_tying()
        self._check_tensors()
        self._settle_formats()

    def fetch(self, weight: Weight) -> Stored:
        if weight.made:
            [(name, shape)] = weight.parts.items()
            values = self._floats(name, self._tensors[name], ALL)
            return Stored(weight.made[1](values.reshape(shape).copy()))
        parts = weight.parts.items()
        blocks = [one for name, shape in parts for one in self._blocks(name, shape, weight.format)]
        values, scales = zip(*blocks, strict=True)
        return Stored(np.concatenate(values), None if scales[0] is None else np.concatenate(scales))

    def check(self, weights: Iterable[Weight]) -> set[str]:
        """Refuses to give what it lacks. Returns the names of the tensors that would be read."""
        used = set()
        for weight in weights:
            for usual, shape in weight.parts.items():
                for origin in self._family.origins(usual, shape, self._tensors):
                    self._check_origin(origin, typed=not weight.made)
                    used.add(origin.name)
        return used

    def _pieces(self, usual: str, shape: Shape) -> Iterator[tuple[str, Tensor]]:
        """What a tensor with this usual name stacks, each by its name in the checkpoint."""
        for origin in self._family.origins(usual, shape, self._tensors):
            yield origin.name, view(self._tensors[origin.name], origin, shape[1:])

    def _floats(self, name: str, tensor: Tensor, rows: slice) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = tensor.floats(rows)
        if not _is_finite(values):
            raise UserError(f"{self.name}: {name} holds values that are not finite")
        return values

    def _blocks(self, usual: str, shape: Shape, format: Format) -> Iterator[Stored]:
        """A draft's embedding and head are cut or padded to the size of the target's."""
        missing = shape[0]
        for name, tensor in self._pieces(usual, shape):
            present = min(missing, count_rows(tensor.shape))
            missing -= present
            for rows in row_blocks((present, *shape[1:])):
                floats = self._floats(name, tensor, rows)
                levels = tensor.levels(rows) if format in GROUPS else None
                stored = (levels and copy_levels(levels, format)) or quantize(floats, format)
                if not tensor.plain:
                    self.conversions.add(name, tensor, rows, floats, stored, format)
                yield stored
        if missing:
            yield quantize(np.zeros((missing, *shape[1:]), np.float32), format)

    def _merge(self, adapter: Adapter) -> None:
        """It may change one of a tied pair and not the other, and then they are tied no more."""
        embed, head = map(self._own_name, (_EMBED, _HEAD))
        if self.model.architecture.tied and (
            table := self._tensors.get(embed) or self._tensors.get(head)
        ):
            self._tensors = {embed: table, head: table} | self._tensors
        self._tensors |= adapter.merge(self._tensors)

    def _settle_tying(self) -> None:
        shape, embed, head = self.model.architecture, *map(self._own_name, (_EMBED, _HEAD))
        if not shape.tied or head not in self._tensors:
            return
        if embed in self._tensors and not _equal(self._tensors[embed], self._tensors[head]):
            # The config is out of date. Like transformers, we believe the weights.
            self.model = replace(self.model, architecture=replace(shape, tied=False))
        else:
            self._tensors[embed] = self._tensors.pop(head)

    def _settle_formats(self) -> None:
        """Each matrix gets the narrowest that suits its tensors. Floats alone all get the same."""
        held = {
            name: {
                tensor.format or "fp32"
                for part in weight.parts.items()
                for _, tensor in self._pieces(*part)
            }
            for name, weight in self.model.tensors().items()
            if weight.matrix and not weight.exact
        }
        if not (every := set().union(*held.values())) & GROUPS.keys():
            self.model = replace(self.model, format=widest(every))
            return
        each = {name: widest(formats) for name, formats in held.items()}
        [(usual, _)] = Counter(each.values()).most_common(1)
        others = {name: format for name, format in each.items() if format != usual}
        self.model = replace(self.model, format=usual, formats=others)

    def _check_tensors(self) -> None:
        for name in sorted(self._tensors.keys() - self.check(self.model.tensors().values())):
            expected = self.model.ignores(name) or self._family.ignores(name)
            if not (expected or self._scheme.ignores(name, self._tensors[name])):
                raise UserError(f"{self.name} has the tensor {name}, which we do not implement")

    def _check_origin(self, origin: Origin, typed: bool) -> None:
        name, tensor = origin.name, self._tensors.get(origin.name)
        if tensor is None:
            hint = ", and tie_word_embeddings is not set" if name == self._own_name(_HEAD) else ""
            raise UserError(f"{self.name} has no tensor {name}{hint}")
        if tensor.format is None and typed:
            raise UserError(
                f"{self.name}: {name} is {tensor.kind}, with no scale that its {KEY} "
                "accounts for; we read bf16, fp16, fp32"
            )
        if tensor.shape != origin.shape:
            raise UserError(
                f"{self.name}: {name} has the shape {tensor.shape}; "
                f"config.json implies {origin.shape}"
            )


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype.name != "bfloat16" or not values.size:
        return bool(np.isfinite(values).all())
    # NumPy would call a function for each. Read as integers, the faulty ones are a sign's largest.
    return bool(values.view(np.int16).max() < 0x7F80 and values.view(np.uint16).max() < 0xFF80)


def _equal(one: Tensor, other: Tensor) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    return all(
        np.array_equal(one.floats(rows), other.floats(rows)) for rows in row_blocks(one.shape)
    )
