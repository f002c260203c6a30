"""Checks of what this Python can import, and of what the system has that it cannot."""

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

from dsa_edge.backends import select
from dsa_edge.backends.tensorrt import library
from dsa_edge.doctor.finding import Finding
from dsa_edge.doctor.system import linux_release
from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.boards import is_jetson
from dsa_edge.power.hardware.sysfs import in_root

_NUMPY_USERS = ("ml_dtypes", "onnxruntime", "cv2")  # compiled against one NumPy or the other
_VENV_FIX = (
    "Run `sudo apt install python3-venv`, and make the environment again with "
    "`/usr/bin/python3 -m venv --system-site-packages`"
)
_SERVICE_USER = "dsa-edge"  # as in the shipped unit
_JETPACK_7 = (38,)  # the first Jetson Linux on Ubuntu 24.04, whose pip will not change the system's Python unasked


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _pip(verb: str, packages: str) -> str:
    """The command for this very Python. A bare `pip` may be another's, or absent."""
    managed = sys.prefix == sys.base_prefix and Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    return f"`{shlex.quote(sys.executable)} -m pip {verb} {'--break-system-packages ' * managed}{packages}`"


def _in_system(root: Path, pattern: str) -> list[Path]:
    return sorted(root.glob(f"usr/lib/python3*/dist-packages/{pattern}")) + sorted(
        root.glob(f"usr/local/lib/python3*/dist-packages/{pattern}")
    )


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
        versions = {"driver": driver.cuda_version(), "NVRTC": nvrtc.version()}
        detail = f"{gpu.name}, {gpu.arch}, {gpu.sms} SMs; " + ", ".join(
            f"{n} {a}.{b}" for n, (a, b) in versions.items()
        )
    return Finding("cuda", "ok", detail)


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
    found = {name: version for name in ("onnxruntime", "onnxruntime-gpu") if (version := installed(name))}
    detail = " and ".join(f"{name} {version}" for name, version in found.items())
    if len(found) == 2:
        fix = f"Run {_pip('uninstall', 'onnxruntime onnxruntime-gpu')}, and install one of them."
        return Finding("onnxruntime", "fault", f"{detail} overwrite each other", fix)
    return Finding("onnxruntime", "ok" if found else "skipped", detail or "not installed; the 'cpu' extra has it")


def check_numpy() -> Iterator[Finding]:
    """Each import is tried in a process of its own, since a clash can crash one."""
    version, clashes = installed("numpy"), 0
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
    """From files alone: importing jtop changes how this process starts others."""
    if not is_jetson(root):
        return Finding("jtop", "skipped", "not a Jetson")
    socket, client = in_root(root, "run/jtop.sock"), installed("jetson-stats")
    services = [metadata.Distribution.at(path).version for path in _in_system(root, "jetson_stats-*-info")]
    if not services and not socket.exists():
        flag = "--break-system-packages " * ((linux_release(root) or ()) >= _JETPACK_7)  # JetPack 6's pip refuses it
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
    """The fields of one line of the board's /etc/passwd or /etc/group. Each member of a group is a field."""
    path = in_root(root, f"etc/{table}")
    lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
    return next((re.split("[:,]", line) for line in lines if line.startswith(f"{name}:")), [])
