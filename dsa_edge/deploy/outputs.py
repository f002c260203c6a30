"""Checking a version against the outputs that export stored. Weights that are wrong can still answer a question."""

from contextlib import closing
from pathlib import Path

from dsa_edge.backends import select
from dsa_edge.backends.check import Agreement, check_outputs
from dsa_edge.bundle.store import open_bundle
from dsa_edge.deploy.host import Host
from dsa_edge.deploy.layout import Version
from dsa_edge.errors import DsaEdgeError

_WITHOUT_CHECK = ("0.1.0", "unknown")  # software that has no `deploy check`. This release opens whatever it can


def check_bundle(folder: Path, backend: str) -> Agreement:
    """Run a bundle on its stored text in this process, and raise if the outputs differ."""
    bundle = open_bundle(folder)
    expected = bundle.expected()
    with closing(select.open_on_bundle(backend, bundle, len(expected.tokens), reserve=0)) as running:
        agreement = check_outputs(running, expected)
    if not agreement.ok:
        raise DsaEdgeError(f"Its outputs on the {running.name} back end are wrong: {agreement}.")
    return agreement


def check_version(host: Host, version: Version, backend: str, timeout_s: float, lock: int) -> None:
    """Have the version's own software check its bundle. That holds the lock too, since it may outlive us."""
    if version.software_version in _WITHOUT_CHECK:
        # Never TensorRT, since this release would replace the engine with one that the other cannot use.
        on_cpu = backend == "onnxruntime" or select.why_no_cuda()
        check_bundle(version.bundle, "onnxruntime" if on_cpu else "cuda")
    else:
        words = "deploy", "check", version.bundle, "--backend", backend
        host.run_software(version.software, *words, timeout_s=timeout_s, keep_open=[lock])
