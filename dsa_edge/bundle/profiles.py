"""A bundle's domain profiles: one file each in its folder `profiles`, beside what export sealed."""

import hashlib
import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from dsa_edge.bundle.added import DAMAGE, AddedFiles, content_of
from dsa_edge.bundle.store import PROFILES_FOLDER, Bundle
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.mapping import in_memory
from dsa_edge.ops.step import Profile, Sparsity
from dsa_edge.records import Record

VERSION = 1
PROFILES = AddedFiles(PROFILES_FOLDER, "profile")


class ProfileRecord(Record):
    version: int = VERSION
    bundle: str  # a digest of the means and biases that it shifts
    text: str  # the file's name
    tokens: int
    thresholds: dict[float, float]


def bundle_digest(bundle: Bundle) -> str:
    parts = (_joined(bundle, bundle.graph.weights, part).tobytes() for part in ("mean", "bias"))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def save_profile(bundle: Bundle, name: str, record: ProfileRecord, shifts: Tensors, state_mean: Array) -> None:
    """Writes a profile. `shifts` has what is added to each mean, in FP16, and to each bias."""
    data = io.BytesIO()
    text = np.frombuffer(record.model_dump_json().encode(), np.uint8)
    mean, bias = (_joined(bundle, shifts, part) for part in ("mean", "bias"))
    np.savez(data, record=text, state=state_mean, mean=mean, bias=bias)
    PROFILES.write(bundle, name, data.getvalue())


def read_profile(bundle: Bundle, name: str) -> tuple[ProfileRecord, Profile]:
    try:
        return _read(bundle, name)
    finally:  # afterwards, so that a folder replaced during the read is noticed too
        bundle.check_in_place()


def read_profiles(bundle: Bundle) -> dict[str, Profile]:
    """Reads the profiles that the bundle has now, and never those of a folder that took its place."""
    profiles = {name: read_profile(bundle, name)[1] for name in PROFILES.names(bundle.path)}
    bundle.check_in_place()
    return profiles


def profile_faults(bundle: Bundle) -> dict[str, str]:
    """Says why each profile that would keep the daemon from starting cannot be used."""
    return PROFILES.faults(bundle, read_profile)


def bias_shift(bundle: Bundle, projection: str, mean_shift: Array) -> Array:
    """Returns what a projection's bias must gain when its mean moves, for the dense model to stay as it was."""
    weights = bundle.graph.weights
    stored = {key: in_memory(array) for key, array in weights.items() if key.startswith(f"{projection}.")}
    matrix = bundle.manifest.architecture.projections[projection].format.matrix(stored, projection)
    shift: Array = mean_shift.astype(np.float32) @ matrix
    return shift


def carry_profiles(old: Bundle, tuned: Bundle, before: dict[float, float], after: dict[float, float]) -> list[str]:
    """Gives a tuned bundle the profiles of the one that it was tuned from, and returns their names.

    `before` and `after` have the two bundles' thresholds by rate, fitted to one and the same text. A profile keeps its
    ratio to them, and moves the means as far as it did. Any other file of that folder, such as a profile that `old`
    could not use either, is copied as it is.
    """
    PROFILES.copy_all(old.path, tuned.path)
    faults = profile_faults(old)
    names = [name for name in PROFILES.names(old.path) if name not in faults]
    rates = sorted(before)
    for name in names:
        record, profile = read_profile(old, name)
        shifts = Tensors()
        for projection in old.manifest.architecture.projections:
            mean = f"{projection}.mean"
            shifts[mean] = (profile.tensors[mean] - old.graph.weights[mean]).astype(np.float16)
            shifts[f"{projection}.bias"] = bias_shift(tuned, projection, shifts[mean])
        ratios = [record.thresholds[rate] / before[rate] if before[rate] else 1 for rate in rates]
        thresholds = {1: 0} | {rate: after[rate] * float(np.interp(rate, rates, ratios)) for rate in after}
        changes = {"bundle": bundle_digest(tuned), "thresholds": thresholds}
        save_profile(tuned, name, record.model_copy(update=changes), shifts, profile.state_mean)
    return names


def holds_only_profiles_of(folder: Path, bundle: Bundle) -> bool:
    """Whether each file among a folder's profiles is the bundle's own, or was carried over from one that it has."""
    return PROFILES.are_all_from(folder, bundle.path, _origin)


def _origin(path: Path) -> object:
    """Returns what tells one measurement from another, and survives `carry_profiles`."""
    with suppress(OSError, *DAMAGE), np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
        return stored["state"].tobytes()
    return content_of(path)


def choose_sparsity(
    bundle: Bundle, mode: str | None, rate: float | None, budget: int | None, profile: str | None
) -> Sparsity:
    return bundle.manifest.sparsity(mode, rate, budget, None if profile is None else read_profile(bundle, profile)[1])


def _read(bundle: Bundle, name: str) -> tuple[ProfileRecord, Profile]:
    path = PROFILES.existing(bundle.path, name)
    weights = bundle.graph.weights
    again = f"Make it again with `dsa-edge profile add --replace`, or delete {path}."
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:  # a zip file, with CRCs
            text = stored["record"].tobytes()
            tensors = Tensors()
            if (version := json.loads(text).get("version", VERSION)) > VERSION:
                raise DsaEdgeError(f"The profile {name} has format version {version}. Upgrade dsa-edge.")
            record = ProfileRecord.model_validate_json(text)
            if record.bundle != bundle_digest(bundle):
                raise DsaEdgeError(f"The profile {name} was made for another bundle. {again}")
            if any(rung.rate not in record.thresholds for rung in bundle.manifest.ladder):
                raise DsaEdgeError(f"The profile {name} was made for another ladder of rates. {again}")
            for part in ("mean", "bias"):
                names = [f"{projection}.{part}" for projection in bundle.manifest.architecture.projections]
                shifts = np.split(stored[part], np.cumsum([weights[key].size for key in names])[:-1])
                tensors |= {key: weights[key] + shift for key, shift in zip(names, shifts, strict=True)}
            return record, Profile(name, record.thresholds, tensors, stored["state"])
    except OSError as error:
        raise DsaEdgeError(f"Cannot read {path}: {error.strerror}. {again}") from error
    except DAMAGE as error:
        raise DsaEdgeError(f"The profile {name} is damaged. {again}") from error


def _joined(bundle: Bundle, tensors: Tensors, part: str) -> Array:
    return np.concatenate([tensors[f"{projection}.{part}"] for projection in bundle.manifest.architecture.projections])
