"""A model as a bundle records it, and all that follows from that: weights, caches and buffers."""

from collections.abc import Mapping
from typing import Self

import msgspec
from msgspec.structs import replace

from graphs.models.architecture import Architecture, SelfAttention
from graphs.models.caches import CacheGroup, StateGroup
from graphs.models.family import Config, Family, parse_architecture, read_family
from graphs.models.layout import draw_buffers, pass_buffers, places
from graphs.models.origins import is_of_another_modality
from graphs.models.quantize import Format
from graphs.models.weights import Weight, decoder_weights, head_weight
from graphs.program.buckets import Bucket, Role
from graphs.program.buffers import Buffer

Shapes = Mapping[str, tuple[int, ...]]  # of a checkpoint's tensors, by name


class Model(msgspec.Struct, frozen=True):
    name: str
    architecture: Architecture
    format: Format  # of its matrices
    formats: dict[str, Format] = {}  # of those that have another, by name

    @classmethod
    def from_config(cls, name: str, config: Config) -> Self:
        return cls(name, parse_architecture(config), "fp32")

    @classmethod
    def family(cls, config: Config) -> Family:
        """What knows where its tensors lie."""
        return read_family(config)

    def with_tensors(self, shapes: Shapes) -> Self:
        """With what only its checkpoint's tensors tell. A fine-tune often drops the MTP layer."""
        if "mtp.fc.weight" in shapes:
            return self
        return replace(self, architecture=replace(self.architecture, predictor=None))

    def ignores(self, tensor: str) -> bool:
        """Old checkpoints stored the rotary frequencies, which follow from the config."""
        unused = tensor.startswith("mtp.") or is_of_another_modality(tensor)
        return unused or tensor.endswith("rotary_emb.inv_freq")

    def in_format(self, format: Format) -> Self:
        # A head in four bits would add nearly half to the model's divergence, to save a twentieth.
        wider: dict[str, Format] = {head_weight(self.architecture): "int8"}
        return replace(self, format=format, formats=wider if format == "int4" else {})

    def with_format_replaced(self, old: Format, new: Format) -> Self:
        usual = new if self.format == old else self.format
        each = {name: new if one == old else one for name, one in self.formats.items()}
        return replace(self, format=usual, formats={n: f for n, f in each.items() if f != usual})

    def tensors(self) -> dict[str, Weight]:
        """What it takes from its checkpoint, before the matrices are given their formats."""
        return decoder_weights(self.architecture)

    def weights(self, role: Role) -> dict[str, Weight]:
        return {
            f"{role}.{name}": weight._replace(format=self.formats.get(name, self.format))
            if weight.matrix and not weight.exact
            else weight
            for name, weight in self.tensors().items()
        }

    def rope_tables(self, role: Role) -> dict[str, SelfAttention]:
        """By name, a mixer that uses each."""
        layers = zip(self.architecture.layers, places(role, self.architecture), strict=True)
        return {at.rope: one.attention for one, at in layers if isinstance(at.group, CacheGroup)}

    def caches(self, role: Role) -> list[CacheGroup]:
        groups = dict.fromkeys(at.group for at in places(role, self.architecture))
        return [one for one in groups if isinstance(one, CacheGroup)]

    def states(self, role: Role) -> list[StateGroup]:
        groups = dict.fromkeys(at.group for at in places(role, self.architecture))
        return [one for one in groups if isinstance(one, StateGroup)]

    def buffers(self, role: Role, widest: Bucket) -> dict[str, Buffer]:
        """All but its caches'."""
        shape = self.architecture
        passing = pass_buffers(role, shape, widest.rows, widest.samples)
        return passing | draw_buffers(role, widest.samples, shape.vocab)
