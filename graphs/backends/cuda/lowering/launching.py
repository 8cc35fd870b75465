"""What lowering any op needs: kernels by their settings, typed pointers and scratch."""

from typing import NamedTuple

from graphs.backends.cuda.launches import Choice, Kernel, Launch
from graphs.memory import all_weights, declare
from graphs.models.quantize import GROUPS
from graphs.program import ops
from graphs.spec import Spec
from graphs.storage import digest


class Pointer(NamedTuple):
    name: str
    type: str


Argument = Pointer | bool | int | float | str | None
Arguments = dict[str, Argument]
_BUFFER_TYPES = {"float32": "fp32", "float16": "fp16", "float8_e4m3fn": "fp8e4nv"}


class Launching:
    def __init__(self, spec: Spec, arch: str) -> None:
        self._spec, self._arch, self.overlaps = spec, arch, int(arch.removeprefix("sm_")) >= 90
        self._buffers, self._weights = declare(spec, pages=0), all_weights(spec)
        self._keys: dict[str, str] = {}
        self.kernels: dict[str, Kernel] = {}
        self.sites: dict[str, dict[str, Choice]] = {}
        self.scratch: dict[str, int] = {}
        self._launches: list[Launch] = []
        self._narrowed: dict[str, str] = {}  # by buffer, the type in which it was last written
        self._begun_norm: tuple[str, str, str] | None = None  # its input, its weight and its type
        self._sparse = False
        self._spare_rows = 0  # that the program keeps for drafts, and seldom has
        self._shares: dict[str, Pointer] = {}  # of this pass's attention, by how it was dealt
        self._recurring: dict[str, Arguments] = {}  # by state, as its last pass had them

    def _launch(
        self, function: str, grid: tuple[int, ...], warps: int, /, **arguments: Argument
    ) -> None:
        self._append(self._kernel(function, arguments, warps), grid, arguments)

    def _append(
        self, key: str, grid: tuple[int, ...], arguments: Arguments, site: str | None = None
    ) -> None:
        passed: dict[str, str | int] = {
            name: value.name if isinstance(value, Pointer) else int(value)
            for name, value in arguments.items()
            if value is not None and not name.isupper()
        }
        x, y, z = (*grid, 1, 1)[:3]
        self._launches.append(Launch(key, (x, y, z), passed, site))

    def _kernel(
        self,
        function: str,
        arguments: Arguments,
        warps: int,
        stages: int = 1,
        groups: bool = True,
        resident: int = 1,
    ) -> str:
        """Its key. Arguments in capitals, and pointers that are None, are compiled in."""
        types, constants = {}, {}
        for name, value in {**arguments, "OVERLAP": self.overlaps}.items():
            if isinstance(value, Pointer):
                types[name] = f"*{value.type}"
            elif name.isupper() or value is None:
                constants[name] = value
            else:
                types[name] = "i32"
        kernel = Kernel(function, types, constants, warps, stages, groups, resident)
        if (spelled := repr(kernel)) not in self._keys:
            self._keys[spelled] = f"{function.partition('.')[2]}-{digest(kernel)[:10]}"
            self.kernels[self._keys[spelled]] = kernel
        return self._keys[spelled]

    def _pointers(self, op: ops.Op, fields: str) -> dict[str, Pointer | None]:
        """Some of an op's fields, for a kernel that calls them by the same names."""
        return {field: self._pointer(getattr(op, field)) for field in fields.split()}

    def _pointer(self, name: str | None) -> Pointer | None:
        return None if name is None else Pointer(name, self.type_of(name))

    def type_of(self, name: str) -> str:
        """The type in which the kernels hold a weight or a buffer."""
        if name in self._weights:
            return "i16" if (format := self._weights[name].format) in GROUPS else format
        # Integers and records are words.
        return self._narrowed.get(name) or _BUFFER_TYPES.get(self._buffers[name].dtype.name, "i32")

    def _input_type(self, matrix: str | None) -> str:
        """What a product takes. fp16 has too little range for a residual not yet normed."""
        wide = matrix is None or self._weights[matrix].format in ("fp16", "fp32")
        return "fp32" if wide else "bf16"

    def _scratch(self, name: str, words: int, type: str = "fp32") -> Pointer:
        self.scratch[f"scratch.{name}"] = max(self.scratch.get(f"scratch.{name}", 4), 4 * words)
        return Pointer(f"scratch.{name}", type)

    def _add_tuned(
        self, kind: str, choices: dict[str, Choice], grid: tuple[int, ...], arguments: Arguments
    ) -> None:
        """A site is named for its default kernel, whose key covers every setting."""
        default = next(iter(choices.values())).kernel
        self.sites[f"{default}-{kind}"] = choices
        self._append(default, grid, arguments, f"{default}-{kind}")
