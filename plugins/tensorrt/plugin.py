"""One IPluginV3 class for every op, and its creators, for either TensorRT product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from plugins.tensorrt.call import FIELD, NAMESPACE, PLUGINS, Call

# Given a call, the addresses of what it reads and then of what it writes, and a stream.
Launcher = Callable[[Call, list[int], int], None]


class Plugins:
    """Our creators, in a product's registry. A plugin keeps the launcher that it was made under."""

    def __init__(self, trt: Any) -> None:
        self.launcher: Launcher | None = None
        creator = _creator_class(trt, _plugin_class(trt), self)
        self.creators = {name: creator(name) for name in PLUGINS.values()}
        for one in self.creators.values():
            if not trt.get_plugin_registry().register_creator(one, NAMESPACE):
                raise RuntimeError(f"TensorRT refused the plugin {one.name}")


# The registry holds bare pointers, so creators must live as long as the process.
registered = functools.cache(Plugins)


def _plugin_class(trt: Any) -> Any:
    types = {"bf16": trt.DataType.BF16, "fp16": trt.DataType.HALF, "fp32": trt.DataType.FLOAT}
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, name: str, field: np.ndarray, launcher: Launcher | None) -> None:
            for base in bases:
                base.__init__(self)
            # A PluginField does not own its data, so the array stays with us.
            self._name, self._field, self._launcher = name, field, launcher
            self.call = msgspec.json.decode(field.tobytes(), type=Call)
            self.plugin_name, self.plugin_version, self.plugin_namespace = name, "1", NAMESPACE
            self.num_outputs = 1 + len(self.call.writes)

        def get_capability_interface(self, kind: Any) -> "Plugin":
            return self

        def get_output_data_types(self, input_types: Any) -> list[Any]:
            return [trt.DataType.INT32, *(types[one.type] for one in self.call.writes)]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            shapes = [(1,), *(one.shape for one in self.call.writes)]
            return [trt.DimsExprs([builder.constant(size) for size in shape]) for shape in shapes]

        def supports_format_combination(self, at: int, tensors: Any, inputs: int) -> bool:
            """Exactly what the cubins were compiled for."""
            wanted = [trt.DataType.INT32, *(types[one.type] for one in self.call.reads)]
            wanted += self.get_output_data_types(None)
            found = tensors[at].desc
            return bool(found.format == trt.TensorFormat.LINEAR and found.type == wanted[at])

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            pass

        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            pass

        def set_tactic(self, tactic: int) -> None:
            pass

        def get_fields_to_serialize(self) -> Any:
            field = trt.PluginField(FIELD, self._field, trt.PluginFieldType.INT8)
            return trt.PluginFieldCollection([field])

        def clone(self) -> "Plugin":
            return Plugin(self._name, self._field, self._launcher)

        def attach_to_context(self, context: Any) -> "Plugin":
            return self.clone()

        def enqueue(
            self,
            input_desc: Any,
            output_desc: Any,
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            # A builder may run a plugin while it times layers, when there is no state to run on.
            if self._launcher is not None:
                self._launcher(self.call, [*inputs[1:], *outputs[1:]], stream)

    return Plugin


def _creator_class(trt: Any, plugin: Any, owner: Plugins) -> Any:
    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, name: str) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = name, "1", NAMESPACE
            field = trt.PluginField(FIELD, np.zeros(0, np.int8), trt.PluginFieldType.INT8)
            self.field_names = trt.PluginFieldCollection([field])

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            [field] = [np.array(one.data).view(np.int8) for one in fields if one.name == FIELD]
            return plugin(self.name, field, owner.launcher)

    return Creator
