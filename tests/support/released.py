"""A stored bundle, for tests that need no export."""

import shutil
from pathlib import Path

import numpy as np

from dsa_edge.bundle.profiles import ProfileRecord, bundle_digest, save_profile
from dsa_edge.bundle.store import open_bundle

BUNDLE_1 = Path(__file__).parents[1] / "bundle/released/bundle-1"


def copy_bundle(folder, *profiles):
    """An opened copy, with profiles of those names."""
    bundle = open_bundle(shutil.copytree(BUNDLE_1, folder))
    for name in profiles:
        save_plain_profile(bundle, name)
    return bundle


def save_plain_profile(bundle, name, /, **changes):
    """One that shifts every mean and bias by 0.125, and takes no time to measure."""
    weights, thresholds = bundle.graph.weights, {rung.rate: rung.threshold for rung in bundle.manifest.ladder}
    keys = [
        f"{projection}.{part}" for projection in bundle.manifest.architecture.projections for part in ("mean", "bias")
    ]
    record = {"bundle": bundle_digest(bundle), "text": "a.txt", "tokens": 1024, "thresholds": thresholds} | changes
    shifts = {key: np.full_like(weights[key], 0.125) for key in keys}
    save_profile(bundle, name, ProfileRecord(**record), shifts, weights["head.mean"])
