"""The real Python bindings of both TensorRT products, and the signatures that they declare."""

import ctypes
import functools
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import tensorrt_rtx

_BUILDER_SYMBOLS = [
    "createInferBuilder_INTERNAL",
    "createInferRefitter_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "createNvOnnxParser_INTERNAL",
    "getBuilderPluginRegistry",
    "getNvOnnxParserVersion",
    "initLibNvInferPlugins",
]
_RTX_ONLY = {
    "create_runtime_cache",
    "set_runtime_cache",
    "serialize",
    "deserialize",
    "dynamic_shapes_kernel_specialization_strategy",
    "is_stream_capturable",
}


@functools.cache
def both_products():
    """The data-centre bindings load on the lean runtime, with blanks in place of the builder."""
    lean = Path(find_spec("tensorrt_lean_libs").origin).parent
    [runtime] = lean.glob("libnvinfer_lean.so.*")
    ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
    blanks = "\n".join(f"long {symbol}(void) {{ return 0; }}" for symbol in _BUILDER_SYMBOLS)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            library = Path(folder, f"lib{name}.so{runtime.suffix}")
            command = [
                "cc",
                "-shared",
                "-fPIC",
                "-xc",
                "-",
                f"-Wl,-soname,{library.name}",
                "-o",
                library,
            ]
            subprocess.run(command, input=blanks.encode(), check=True)
            ctypes.CDLL(library)
    import tensorrt_bindings

    return tensorrt_rtx, tensorrt_bindings


def having(name):
    """The products that a name is used with."""
    return both_products()[:1] if name in _RTX_ONLY else both_products()


def overloads(method):
    """For each, the parameters after self as (type, has a default)."""
    found = re.findall(r"^(?:\d+\. )?\w+\(self: [\w.]+(.*)\) -> ", method.__doc__, re.MULTILINE)
    split = (re.split(r", \w+: ", parameters)[1:] for parameters in found)
    return [[(one.split(" = ")[0], " = " in one) for one in parameters] for parameters in split]


def _fits(value, declared):
    names = {int: ["SupportsInt"], bytes: ["Buffer"]}.get(type(value), [])
    names += [kind.__name__ for kind in type(value).__mro__]
    return any(re.search(rf"\b{name}\b", declared) for name in names)


def real_class(trt, kind):
    """From the compiled module, as the stand-in replaces a name in the package."""
    return getattr(sys.modules[trt.ILogger.__module__], kind)


def check_call(kind, name, arguments):
    for trt in having(name):
        accepted = [
            parameters
            for parameters in overloads(getattr(real_class(trt, kind), name))
            if sum(not optional for _, optional in parameters) <= len(arguments) <= len(parameters)
            and all(
                _fits(value, declared)
                for value, (declared, _) in zip(arguments, parameters, strict=False)
            )
        ]
        assert accepted, f"{trt.__name__}.{kind}.{name} takes no {[*map(type, arguments)]}"
