"""Has a child process build each program's engine. TensorRT may abort, and we must not."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from graphs.backends import Progress, Recipe
from graphs.backends.tensorrt import products
from graphs.backends.tensorrt.export import export
from graphs.errors import UserError


def build_engines(recipe: Recipe, progress: Progress) -> None:
    """Writes NAME.onnx and NAME.engine for each program."""
    names, stage = list(recipe.programs), f"Building engines for {recipe.target}"
    for done, name in enumerate(names, start=1):
        model = export(recipe.spec, recipe.programs[name], recipe.target)
        (recipe.folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        progress("Exporting to ONNX", done, len(names))

    cache = products.cache_path(recipe.target, "timings")
    progress(stage, 0, len(names))
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        product, done = products.choose(recipe.target), 0
        command = [sys.executable, "-P", "-m", "graphs.backends.tensorrt.engine_builder"]
        command += [product, recipe.target, str(cache), str(recipe.folder), *names]
        environment = _with_library_link(Path(scratch))
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as child:
            try:
                for done, _ in enumerate(child.stdout or [], start=1):
                    progress(stage, done, len(names))
            finally:
                child.kill()
        if done < len(names):
            log.seek(0)
            reason = log.read().decode(errors="replace").strip()[-1500:]
            raise UserError(
                f"TensorRT could not build {names[done]}; try `--backend cuda`:\n{reason}"
            )


def _with_library_link(folder: Path) -> dict[str, str]:
    """RTX's ONNX parser opens its library by a name that the wheel lacks, and aborts without it."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    found = find_spec("tensorrt_rtx_libs")
    if found and found.origin:
        for library in Path(found.origin).parent.glob("libtensorrt_rtx.so.?"):
            (folder / "libtensorrt_rtx.so").symlink_to(library)
        paths = [str(folder), *filter(None, [environment.get("LD_LIBRARY_PATH")])]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(paths)
    return environment
