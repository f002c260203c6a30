"""The outputs that are stored beside the bundles of format 3. The code that wrote those bundles ran this too."""

import numpy as np

import dsa_edge
from dsa_edge.backends.running import prefill
from dsa_edge.bundle.profiles import PROFILES, read_profile
from dsa_edge.ops.step import DRAFT_RANKS, DraftStep, Sparsity
from tests.support.rows import decode

TOKENS = np.random.default_rng(0).integers(256, size=100).tolist()
FRAME = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8).repeat(12, axis=0).repeat(12, axis=1)


def sparsities(bundle):
    manifest = bundle.manifest
    cases = {"dense": Sparsity(), "routed": Sparsity(0, 8), "gated": manifest.sparsity("aggressive")}
    for name in PROFILES.names(bundle.path):
        cases["profile"] = manifest.sparsity("aggressive", profile=read_profile(bundle, name)[1])
    return cases


def backend_outputs(bundle, backend):
    """By case: the logits at positions 99 down to 92, each followed by the counted rate."""
    cases = sparsities(bundle)
    prefill(backend, TOKENS, 0)
    steps = [[np.append(*decode(backend, TOKENS[at], at, s)) for s in cases.values()] for at in range(99, 91, -1)]
    return dict(zip(cases, np.swapaxes(steps, 0, 1).astype(np.float32), strict=True))


def draft_tokens(backend):
    prefill(backend, TOKENS[:20], 0, 0, TOKENS[20])
    return backend.draft([TOKENS[20]], DraftStep(19, 3)).tokens[::DRAFT_RANKS]


def answer_tokens(bundle):
    """A greedy answer through the Python API, to a picture where the model reads one."""
    images = FRAME if bundle.manifest.architecture.vision else None
    with dsa_edge.load(bundle.path, backend="onnxruntime", mode="dense") as model:
        return model.generate("What is here?", images=images, max_tokens=8).usage.tokens
