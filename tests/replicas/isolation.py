"""The only way that a test starts Ray: cut off from every network, with its look-ups off.

In Ray 2.61, which `dev` pins:
- the dashboard process asks cloud metadata addresses, even with usage statistics off, unless
  HOME has a ray_bootstrap_config.yaml;
- it reports that statistics are off, unless `ray.init` started the cluster;
- a node finds its outward address by way of 8.8.8.8, unless clusters are turned off;
- only TPUs, TLS and leader election cause more, and no variable for those is passed on.
Read the source again before raising the pin, and correct docs/deployment.md.
"""

import fcntl
import os
import socket
import struct
import subprocess
from pathlib import Path

# With a process namespace too, all that Ray starts ends with the command, however that ends.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call made after the shutdown starts another cluster
}
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def obstacle():
    """Why Ray must not be started here, or None."""
    if [*Path("/dev").glob("accel?*"), *Path("/dev/vfio").glob("[0-9]*")]:
        return "Ray could take a device here for a TPU, and ask a metadata address about it"
    listing = [*_UNSHARE, "cat", "/proc/net/dev"]
    try:
        made = subprocess.run(listing, capture_output=True, text=True)
    except OSError as error:
        return f"no network namespace can be made: {error}"
    if made.returncode:
        return f"no network namespace can be made: {made.stderr.strip()}"
    if made.stdout.count(":") != 1:
        return "a new network namespace has more than loopback"
    return None


def run_isolated(command, home, variables, **options):
    (home / _BOOTSTRAP).write_text("{}\n")
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **variables, **_QUIET}
    return subprocess.run([*_UNSHARE, *map(str, command)], env=environment, **options)


def start_ray(**options):
    """Refuses anywhere but under `run_isolated`."""
    interfaces = [name for _, name in socket.if_nameindex()]
    quiet = _QUIET.items() <= os.environ.items() and (Path.home() / _BOOTSTRAP).is_file()
    if interfaces != ["lo"] or not quiet:
        raise RuntimeError("Ray is started only under `run_isolated`")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

    import ray

    folder = str(Path.home() / "ray")
    small = {"include_dashboard": False, "object_store_memory": 80 << 20}
    return ray.init("local", _temp_dir=folder, **small | options)
