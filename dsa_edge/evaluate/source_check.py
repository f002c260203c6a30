"""Telling the source of a bundle that has no digest of its weights, by the KL that export recorded."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dsa_edge.bundle.manifest import Provenance
from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.windows import BUILT_IN_TEXT, UserText, calibration_windows, passage_tokens
from dsa_edge.runtime.tokenizer import Tokenizer

# The right source's KL is at most the recorded one times a factor, plus a margin. Both depend on the text.
_ON_THE_SAME_TEXT = 1.2, 0.003  # a back end's rounding is all that differs
_ON_TUNING_TEXT = 1.5, 0.003  # 64 tokens of one of the kinds of text on which tuning measured
_ON_CALIBRATION_TEXT = 4.0, 0.03  # 64 tokens that the model may have written, and far more varied than a user's logs
_ON_OTHER_TEXT = 4.0, 0.3  # the fixed passage, which may be quite unlike the calibration text


def check_recorded_kl(
    model: Provenance,
    tokenizer: Tokenizer,
    sample: Array,
    dense_kl: Callable[[Array], float],
    reference: str,
    text: Path | None = None,
) -> None:
    """Refuses a `reference` from which the dense model is further than export measured.

    `sample` has the windows that were stored with the model, and `text` may be its calibration text. `dense_kl` scores
    the dense model against the reference.
    """
    recorded = model.ladder[0].kl
    windows = _held_out_windows(model, tokenizer, text)
    if windows is not None:
        factor, margin = _ON_THE_SAME_TEXT
    else:
        windows = sample
        is_passage = np.array_equal(sample, [passage_tokens(tokenizer, sample.shape[1])])
        own_text = _ON_TUNING_TEXT if model.tuning else _ON_CALIBRATION_TEXT
        factor, margin = _ON_OTHER_TEXT if is_passage else own_text
        comparisons = model.tuning.comparisons if model.tuning else []
        recorded = max([recorded, *(found.after for found in comparisons if found.rate == 1)])
    measured = dense_kl(windows)
    if not measured <= factor * recorded + margin:
        raise DsaEdgeError(
            f"{reference} is not this bundle's source: the KL from it is {measured:.3f}, where {recorded:.3f} was "
            "recorded. Name the right one with --reference, or export it again."
        )


def _held_out_windows(model: Provenance, tokenizer: Tokenizer, path: Path | None) -> Array | None:
    """Those on which the ladder was measured, if their text is at hand. Tuning measures on text that is not kept."""
    if model.tuning:
        return None
    settings = model.recipe["calibration"]
    size = min(settings["window"], model.architecture.max_context)
    fitted = settings["windows"]
    held_out = settings["held_out"]
    text = UserText.read(path if path and path.is_file() else BUILT_IN_TEXT, tokenizer, size, fitted + held_out)
    if text.sha256 != model.calibration.sha256:
        return _held_out_windows(model, tokenizer, None) if path else None
    return calibration_windows(text.tokens, size, fitted, held_out, tokenizer.opening)[1] if text.whole else None
