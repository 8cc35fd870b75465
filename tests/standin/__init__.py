"""A stand-in for the CUDA driver, so that the real back end runs where there is no GPU.

The real cuda-python loads a `libcuda.so.1` of ours, whose calls land in `driver.py`. Kernels run
in Triton's interpreter. It proves the logic and the use of the driver, and nothing about speed,
races or a GPU's bits.
"""

import os
import subprocess
from pathlib import Path

_SHIM = """
void *(*lookup)(const char *name);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags,
                        int *status) {
  *function = lookup(name);
  if (status) *status = *function ? 0 : 1;
  return 0;
}
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
"""

# The compiler's children drop TRITON_INTERPRET, and with it the stand-in.
_SITE = """
import os, sys
if os.environ.get("TRITON_INTERPRET"):
    sys.path.append({root!r})
    from tests.standin import driver
    driver.install()
    if os.environ.get("STANDIN_TENSORRT"):
        from tests.tensorrt import runtime
        runtime.install()
"""


def environment(folder):
    """The environment of a process that sees a GPU. Its cubins must lie under `folder`."""
    home = folder / "standin"
    home.mkdir()
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", home / "libcuda.so.1"]
    subprocess.run(["cc", "-xc", "-", *library], input=_SHIM.encode(), check=True)
    (home / "sitecustomize.py").write_text(_SITE.format(root=str(Path(__file__).parents[2])))
    return os.environ | {
        "LD_LIBRARY_PATH": str(home),
        "PYTHONPATH": str(home),
        "TRITON_INTERPRET": "1",
        "STANDIN_FOLDER": str(folder),
        "TMPDIR": str(folder),
    }
