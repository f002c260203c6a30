"""What `quantize` writes: the compressed model, and its router."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from dsa_edge.bundle.lift import lift
from dsa_edge.bundle.manifest import FORMAT_VERSION, Provenance, RouterReport
from dsa_edge.bundle.sealed import FolderFormat
from dsa_edge.bundle.store import TEMPLATE_FILE, TOKENIZER_FILE, TOOL_TEMPLATE_FILE, TextAssets
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors

_TENSORS_FILE = "quantized.safetensors"
_WINDOWS = "calibration.windows"  # which version 0.1.0 stored in place of the router
_ROUTER_KLS = "calibration.router_kls"

QUANTIZED = FolderFormat(
    noun="quantized model",
    command="quantize",
    index="quantized.json",
    version=FORMAT_VERSION,
    content=Provenance,
    members=frozenset({_TENSORS_FILE, TOKENIZER_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE}),
)


@dataclass(frozen=True)
class Router:
    tensors: Tensors
    report: RouterReport


@dataclass(frozen=True)
class Quantized:
    provenance: Provenance
    tensors: Tensors
    text: TextAssets
    windows: Array | None = None  # of the text that it was fitted to. That may be private, so they are never saved
    router: Router | None = None  # as the provenance's recipe describes it

    def save(self, folder: Path) -> None:
        assert self.router
        kls = np.array([self.router.report.initial_kl, self.router.report.distilled_kl])
        (folder / _TENSORS_FILE).write_bytes(save({**self.tensors, **self.router.tensors, _ROUTER_KLS: kls}))
        self.text.save(folder)
        QUANTIZED.seal(folder, self.provenance)

    @classmethod
    def load(cls, folder: Path) -> "Quantized":
        provenance, files = QUANTIZED.open(folder)
        tensors = load_file(folder / _TENSORS_FILE)
        windows = tensors.pop(_WINDOWS, None)
        router = _pop_router(tensors, provenance.architecture) if _ROUTER_KLS in tensors else None
        provenance = lift(provenance, tensors)
        return cls(provenance, tensors, TextAssets.load(folder, files), windows, router)


def _pop_router(tensors: Tensors, architecture: Architecture) -> Router:
    own = {name: tensors.pop(name) for name, spec in architecture.tensors().items() if spec.role == "router"}
    initial, distilled = tensors.pop(_ROUTER_KLS).tolist()
    parameters = sum(tensor.size for tensor in own.values())
    return Router(own, RouterReport(parameters=parameters, initial_kl=initial, distilled_kl=distilled))
