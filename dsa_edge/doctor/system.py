"""Checks of the board, its system software and its permissions. They only read."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from dsa_edge.backends.memory import NVMAP_ADVICE, megabytes
from dsa_edge.doctor.finding import Finding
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


def linux_release(root: Path) -> tuple[int, ...] | None:
    """Of Jetson Linux, as in (36, 4, 3)."""
    path = in_root(root, _RELEASE)
    text = path.read_text(errors="replace") if path.is_file() else ""
    match = re.search(r"R(\d+) \(release\), REVISION: (\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else None


def check_board(root: Path) -> Finding:
    if not is_jetson(root):
        return Finding("board", "skipped", "not a Jetson" + f", by the files under {root}" * (root != _OWN_ROOT))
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
    detail = f"{f'JetPack {names[-1]}, ' if names else ''}Jetson Linux {'.'.join(map(str, release))}"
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
    return [node for name in _GPU_NODES if (node := in_root(root, name)).exists()]


def _needed_access(node: Path) -> int:
    """What CUDA opens a device file for. It only reads /dev/nvmap, whose mode on a board is 0440."""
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
