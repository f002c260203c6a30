"""Checks of the board, its system software and permissions, and of what this Python can import. They only read."""

import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path

import psutil

from dsa_edge.backends import select
from dsa_edge.backends.memory import NVMAP_ADVICE, megabytes
from dsa_edge.backends.tensorrt import library
from dsa_edge.doctor.finding import Finding
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import cache_folder
from dsa_edge.power.hardware.boards import detect_board, device_tree, is_jetson, is_super
from dsa_edge.power.hardware.sysfs import in_root

# By Jetson Linux release. One that is not listed gets the nearest earlier name of its series.
_JETPACKS = {
    (36, 2, 0): "6.0 preview",
    (36, 3, 0): "6.0",
    (36, 4, 0): "6.1",
    (36, 4, 3): "6.2",
    (36, 4, 4): "6.2.1",
    (36, 5, 0): "6.2.2",
    (38, 2, 0): "7.0",
    (38, 4, 0): "7.1",
    (39, 2, 0): "7.2",
}
_OLDEST = (36, 4, 0)  # the first with CUDA 12.6 and TensorRT 10.3
_GPU_NODES = ("dev/nvmap", "dev/nvhost-ctrl-gpu", "dev/nvgpu/igpu0/ctrl", "dev/nvidiactl")
_OWN_ROOT = Path("/")
_RELEASE = "etc/nv_tegra_release"

_NUMPY_USERS = ("ml_dtypes", "onnxruntime", "cv2")  # compiled against one NumPy or the other
_VENV_FIX = (
    "Run `sudo apt install python3-venv`, and make the environment again with "
    "`/usr/bin/python3 -m venv --system-site-packages`"
)
_SERVICE_USER = "dsa-edge"  # as in the shipped unit
_JETPACK_7 = (38,)  # the first Jetson Linux on Ubuntu 24.04, whose pip will not change the system's Python unasked


def linux_release(root: Path) -> tuple[int, ...] | None:
    """Read the release of Jetson Linux, as in (36, 4, 3)."""
    path = in_root(root, _RELEASE)
    text = path.read_text(errors="replace") if path.is_file() else ""
    match = re.search(r"R(\d+) \(release\), REVISION: (\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else None


def check_board(root: Path) -> Finding:
    if not is_jetson(root):
        where = "" if root == _OWN_ROOT else f", by the files under {root}"
        return Finding("board", "skipped", f"not a Jetson{where}")
    model = " ".join(device_tree(root, "model"))
    if board := detect_board(root):
        title = f"{board.title}{' Super' if is_super(root) else ''}"
        return Finding("board", "ok", f"{title}, {board.sms} SMs ({model})", figures={"profile": board.name})
    detail = f"{model} has no profile ({', '.join(device_tree(root, 'compatible'))})"
    return Finding("board", "warning", detail, "An Orin or Thor still runs; add its profile to devices/.")


def check_jetpack(root: Path) -> Finding:
    if not is_jetson(root):
        return Finding("jetpack", "skipped", "not a Jetson")
    if not (release := linux_release(root)):
        detail = f"{root / _RELEASE} names no release"
        return Finding("jetpack", "warning", detail, "In a container, mount it from the host.")
    names = [name for known, name in _JETPACKS.items() if known[0] == release[0] and known <= release]
    jetpack = f"JetPack {names[-1]}, " if names else ""
    detail = f"{jetpack}Jetson Linux {'.'.join(map(str, release))}"
    if release < _OLDEST:
        return Finding("jetpack", "fault", f"{detail} is too old", "Flash JetPack 6.1 or later.")
    return Finding("jetpack", "ok", detail)


def check_memory(root: Path) -> Finding:
    memory = psutil.virtual_memory()
    detail = f"{megabytes(memory.available)} available of {megabytes(memory.total)}"
    if is_jetson(root) and memory.free < memory.available / 4:
        fix = f"A large GPU allocation may fail. {NVMAP_ADVICE}"
        return Finding("memory", "warning", f"{detail}, but only {megabytes(memory.free)} outside the page cache", fix)
    return Finding("memory", "ok", detail)


def _gpu_nodes(root: Path) -> list[Path]:
    return list(filter(Path.exists, (in_root(root, name) for name in _GPU_NODES)))


def _needed_access(node: Path) -> int:
    """Say what CUDA opens a device file for. It only reads /dev/nvmap, whose mode on a board is 0440."""
    return os.R_OK if node.name == "nvmap" else os.R_OK | os.W_OK


def check_permissions(root: Path) -> Iterator[Finding]:
    # CUDA opens this process's own /dev, which in a container is not under the host's root.
    nodes = _gpu_nodes(_OWN_ROOT) or _gpu_nodes(root)
    if denied := [node for node in nodes if not os.access(node, _needed_access(node))]:
        fix = "Run `sudo usermod -aG video,render $USER`, and log in again."
        yield Finding("gpu access", "fault", f"this user cannot open {', '.join(map(str, denied))}", fix)
    elif nodes:
        yield Finding("gpu access", "ok", f"this user can open {', '.join(map(str, nodes))}")
    elif is_jetson(root):
        yield Finding("gpu access", "fault", "the GPU has no device files", "Start a container with --runtime nvidia.")

    cache = cache_folder().absolute()
    if os.access(next(folder for folder in (cache, *cache.parents) if os.path.exists(folder)), os.W_OK):  # noqa: PTH110
        yield Finding("cache", "ok", f"{cache} is writable")
    else:
        fix = "Set DSA_EDGE_CACHE to a writable folder."
        yield Finding("cache", "warning", f"{cache} is not writable, so kernels compile at every start", fix)


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _pip(verb: str, packages: str) -> str:
    """Word the pip command for this very Python. A bare `pip` may be another's, or absent."""
    managed = sys.prefix == sys.base_prefix and Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    flag = "--break-system-packages " if managed else ""
    return f"`{shlex.quote(sys.executable)} -m pip {verb} {flag}{packages}`"


def _in_system(root: Path, pattern: str) -> list[Path]:
    folders = "usr/lib", "usr/local/lib"
    return [path for folder in folders for path in sorted(root.glob(f"{folder}/python3*/dist-packages/{pattern}"))]


def check_python() -> Finding:
    detail = f"{platform.python_version()} at {sys.executable}, on {platform.platform()}"
    return Finding("python", "ok", f"{detail}; dsa-edge {installed('dsa-edge') or 'from a source folder'}")


def check_cuda(root: Path) -> Finding:
    if obstacle := select.why_no_cuda():
        if not is_jetson(root):
            fix = "Models run on the CPU. The kernels need an NVIDIA GPU of compute capability 8.0 or more."
            return Finding("cuda", "warning", obstacle, fix)
        return Finding("cuda", "fault", obstacle, "Install the 'jetson' extra, and `sudo apt install nvidia-jetpack`.")
    from dsa_edge.backends import driver, nvrtc

    with closing(select.open_gpu()) as gpu:
        versions = "driver {}.{}, NVRTC {}.{}".format(*driver.cuda_version(), *nvrtc.version())
        return Finding("cuda", "ok", f"{gpu.name}, {gpu.arch}, {gpu.sms} SMs; {versions}")


def check_tensorrt(root: Path) -> Finding:
    try:
        return Finding("tensorrt", "ok", library.version())
    except library.AbsentError:
        pass
    except DsaEdgeError as error:
        return Finding("tensorrt", "fault", str(error), "Follow that advice, or use --backend cuda.")
    if hidden := _in_system(root, "tensorrt"):
        detail = f"{hidden[0]} exists, but this Python cannot see it"
        return Finding("tensorrt", "fault", detail, f"{_VENV_FIX}; a pyenv or conda Python will not do.")
    if is_jetson(root):
        fix = "Run `sudo apt install python3-libnvinfer`. The cuda back end works without it."
        return Finding("tensorrt", "warning", "the Python bindings are absent", fix)
    return Finding("tensorrt", "skipped", "not installed; the 'tensorrt' extra has it")


def check_onnxruntime() -> Finding:
    found = list(filter(installed, ("onnxruntime", "onnxruntime-gpu")))
    detail = " and ".join(f"{name} {installed(name)}" for name in found)
    if len(found) == 2:
        fix = f"Run {_pip('uninstall', 'onnxruntime onnxruntime-gpu')}, and install one of them."
        return Finding("onnxruntime", "fault", f"{detail} overwrite each other", fix)
    return Finding("onnxruntime", "ok" if found else "skipped", detail or "not installed; the 'cpu' extra has it")


def check_numpy() -> Iterator[Finding]:
    """Try each import of a module that is built against NumPy, in a process of its own, since a clash can crash."""
    version = installed("numpy")
    clashes = 0
    for module in _NUMPY_USERS:
        probe = subprocess.run(
            [sys.executable, "-c", f"import {module}"], capture_output=True, text=True, errors="replace"
        )
        if probe.returncode and ("numpy" in probe.stderr.lower() or "_ARRAY_API" in probe.stderr):
            clashes += 1
            older = str(version).startswith("1.")
            downgrade = _pip("install", "'numpy<2' 'ml-dtypes<0.6'")
            fix = f"Install a {module} made for NumPy 1." if older else f"Run {downgrade}."
            detail = f"{module} does not load with NumPy {version}: {probe.stderr.strip().splitlines()[-1]}"
            yield Finding("numpy", "fault", detail, fix)
    if not clashes:
        yield Finding("numpy", "ok", f"{version}, with no clash")


def check_jtop(root: Path) -> Finding:
    """Check jtop by its files alone, since importing jtop changes how this process starts others."""
    if not is_jetson(root):
        return Finding("jtop", "skipped", "not a Jetson")
    socket = in_root(root, "run/jtop.sock")
    client = installed("jetson-stats")
    services = [metadata.Distribution.at(path).version for path in _in_system(root, "jetson_stats-*-info")]
    if not services and not socket.exists():
        flag = "--break-system-packages " if (linux_release(root) or ()) >= _JETPACK_7 else ""  # older pips refuse it
        fix = f"To watch power, run `sudo apt install python3-pip && sudo pip3 install {flag}jetson-stats`."
        return Finding("jtop", "warning", "not installed", fix)
    if not socket.exists():
        return Finding("jtop", "warning", "its service is not running", "Run `sudo systemctl restart jtop.service`.")
    if not os.access(socket, os.R_OK | os.W_OK):
        fix = "Run `sudo usermod -aG jtop $USER`, and log in again."
        return Finding("jtop", "warning", f"this user cannot open {socket}", fix)
    service = services[-1] if services else None
    detail = f"service {service or 'of unknown version'}, client {client or 'not in this environment'}"
    if service and client and service.split(".")[:2] != client.split(".")[:2]:
        fix = f"Run {_pip('install', f'jetson-stats=={service}')}."
        return Finding("jtop", "warning", f"{detail}: they must match", fix)
    if _entry(root, "passwd", _SERVICE_USER) and _SERVICE_USER not in _entry(root, "group", "jtop"):
        fix = f"Run `sudo usermod -aG jtop {_SERVICE_USER} && sudo systemctl try-restart dsa-edge`."
        return Finding("jtop", "warning", f"the service's user {_SERVICE_USER} is not in the group jtop", fix)
    return Finding("jtop", "ok", detail)


def _entry(root: Path, table: str, name: str) -> list[str]:
    """Read the fields of one line of the board's /etc/passwd or /etc/group. Each member of a group is a field."""
    path = in_root(root, f"etc/{table}")
    lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
    return next((re.split("[:,]", line) for line in lines if line.startswith(f"{name}:")), [])
