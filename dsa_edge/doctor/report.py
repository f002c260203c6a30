"""The plain `doctor`'s checks in order, and the redaction of a report."""

import json
import os
import re
import socket
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import dsa_edge
from dsa_edge.backends import select
from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.tensorrt.build import built_for
from dsa_edge.backends.tensorrt.store import UnusableEngineError, find_engine
from dsa_edge.bundle.adapters import adapter_faults
from dsa_edge.bundle.profiles import profile_faults
from dsa_edge.bundle.store import BUNDLE, Bundle, open_bundle
from dsa_edge.doctor import machine
from dsa_edge.doctor.finding import Finding
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.files import cache_folder
from dsa_edge.power.hardware.sysfs import board_root

_STEPS = 16
_REPEATS = 3
_REPORT = "Try another --backend, and report this with the file that `dsa-edge doctor BUNDLE --full` writes."

_HOMES = [f"/{name}(?=/)" for name in ("home", "root", "Users", "media")]  # a disk is mounted under its user's name
_HOMES.append("~(?=/)")
_REST_OF_PATH = r"(?:/[^\s'\"`,;:)]*)?"
_START = r"(?<![\w.>/-])"
_END = r"(?![\w-]|\.\w)"


def examine(bundle: Path | None = None, reserve: int = DEFAULT_RESERVE) -> Iterator[Finding]:
    root = board_root()
    yield machine.check_python()
    yield machine.check_board(root)
    yield machine.check_jetpack(root)
    yield machine.check_memory(root)
    yield from machine.check_permissions(root)
    try:
        yield machine.check_cuda(root)
    except Exception as error:  # bindings that do not match the driver fail in many ways
        yield Finding("cuda", "fault", str(error), "Install the CUDA extra that matches the driver, and reboot.")
    yield machine.check_tensorrt(root)
    yield machine.check_onnxruntime()
    yield from machine.check_numpy()
    yield machine.check_jtop(root)
    if bundle is not None:
        yield from _examine_bundle(bundle, reserve)


def check_bundle(path: Path) -> Generator[Finding, None, Bundle | None]:
    """Check a bundle with its profiles and adapters, and return it if it opens."""
    try:
        bundle = open_bundle(path)
    except DsaEdgeError as error:
        yield Finding("bundle", "fault", str(error), "Give the folder that `dsa-edge export` wrote, copied whole.")
        return None
    manifest = bundle.manifest
    detail = f"{manifest.source.model}, recipe {manifest.recipe['name']}, checksums verified"
    yield Finding("bundle", "ok", detail, None, manifest.model_dump(mode="json", include={"architecture", "modes"}))
    for noun, faults in (("profile", profile_faults(bundle)), ("adapter", adapter_faults(bundle))):
        for name, fault in faults.items():
            yield Finding(f"{noun} {name}", "fault", fault, "`dsa-edge serve` refuses the bundle until then.")
    return bundle


def _examine_bundle(path: Path, reserve: int) -> Iterator[Finding]:
    bundle = yield from check_bundle(path)
    if bundle is None:
        return
    findings = [try_backend(name, bundle, reserve) for name in select.BACKENDS if name != "auto"]
    yield from findings
    if all(finding.status == "skipped" for finding in findings):
        yield Finding("back ends", "fault", "none can run here", "Install the 'jetson' extra, or the 'cpu' one.")


def try_backend(name: str, bundle: Bundle, reserve: int) -> Finding:
    """Check a back end's outputs and speed. It builds nothing, so the report shows the engine as it was found."""
    check = f"{name} back end"
    rebuild = f"Run `dsa-edge build {bundle.path}`."
    try:
        select.check_backend(name)
    except DsaEdgeError as error:
        return Finding(check, "skipped", str(error))
    try:
        if name == "tensorrt" and not find_engine(bundle, built_for(bundle, select.open_gpu)):
            return Finding(check, "skipped", "no engine was built", rebuild)
        expected = bundle.expected()
        context = len(expected.tokens)
        steps = min(_STEPS, context - 1)
        with closing(select.open_on_bundle(name, bundle, context, reserve)) as backend:
            agreement = check_outputs(backend, expected)
            benchmark = Benchmark(backend, bundle.manifest.architecture.vocabulary, context - steps)
            speed = benchmark.measure(bundle.manifest.sparsity(), steps, _REPEATS)
    except UnusableEngineError as error:
        return Finding(check, "fault", str(error), rebuild)
    except Exception as error:  # whatever went wrong belongs in the report
        return Finding.of_error(check, error, _REPORT)
    detail = f"{speed.tokens_per_s:,.1f} tokens/s on {backend.device}; {agreement}"
    figures = {"tokens_per_s": speed.tokens_per_s, **asdict(agreement)}
    if agreement.ok:
        return Finding(check, "ok", detail, None, figures)
    return Finding(check, "fault", detail, _REPORT, figures)


class Redactor:
    """Takes the host's name and users' paths out of a report.

    A known folder becomes a word such as <bundle>, and any other path in a home folder goes whole.
    """

    def __init__(self, folders: Mapping[str, str | Path]) -> None:
        known = {"cache": cache_folder(), "package": Path(dsa_edge.__file__).parent, **folders}
        known |= {"environment": sys.prefix, "python": sys.base_prefix}
        spellings = {
            spelled: f"<{name}>"
            for name, path in known.items()
            for spelled in (os.path.abspath(path), os.path.realpath(path))  # noqa: PTH100 (it also drops any "..")
            if spelled not in ("/", "/usr", "/usr/local")
        }
        self._rules = [(re.escape(path) + _END, spellings[path]) for path in sorted(spellings, key=len, reverse=True)]
        own = [folder for folder in (os.environ.get("HOME", ""), str(Path.cwd())) if folder.count("/") > 1]
        homes = [*(re.escape(folder) + _END for folder in sorted(own, key=len, reverse=True)), *_HOMES]
        self._rules.append((f"(?:{'|'.join(homes)}){_REST_OF_PATH}", "<private path>"))
        if host := socket.gethostname():
            names = f"{re.escape(host)}|{re.escape(host.partition('.')[0])}"
            self._rules.append((rf"{_START}(?:{names})(?![\w-])", "<host>"))

    @classmethod
    def for_bundle(cls, bundle: Path | None) -> "Redactor":
        """Make one that also knows a bundle's folder, and its source if that was a folder where it was exported."""
        if bundle is None:
            return cls({})
        folders: dict[str, str | Path] = {"bundle": bundle.expanduser()}
        with suppress(OSError, ValueError, LookupError, TypeError):  # a damaged bundle is a finding of its own
            source = str(json.loads((bundle.expanduser() / BUNDLE.index).read_bytes())["source"]["model"])
            if source.startswith("/"):
                folders["checkpoint"] = source
        return cls(folders)

    def __call__(self, value: Any) -> Any:
        """Redact every string in a JSON value."""
        if isinstance(value, Mapping):
            return {key: self(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self(each) for each in value]
        if isinstance(value, str):
            for pattern, word in self._rules:
                value = re.sub(pattern, word, value)
        return value
