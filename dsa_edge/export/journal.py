"""Finished stages of an export, kept in the cache folder so that an interrupted one can resume."""

import hashlib
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dsa_edge.description.tensors import Tensors
from dsa_edge.files import cache_folder, write_file
from dsa_edge.progress import Progress

_NONCE_BYTES = 16


def _folder(output: Path) -> Path:
    return cache_folder() / "exports" / hashlib.sha256(bytes(output.resolve())).hexdigest()[:16]


def discard_journal(output: Path) -> None:
    shutil.rmtree(_folder(output), ignore_errors=True)


class Journal:
    """Keeps the finished stages of one output. They are used only if `inputs` and export's code are what they were.

    Some stages hold tokens of the user's text. Given that text's `key`, all are encrypted, so that what an interrupted
    run leaves behind can be read only by one who has the text.
    """

    def __init__(self, output: Path, inputs: object, progress: Progress, key: bytes | None = None) -> None:
        self._key = key
        digest = hashlib.sha256(repr(inputs).encode())
        export = Path(__file__).parent
        for source in sorted([*export.rglob("*.py"), *export.parent.glob("description/**/*.py")]):
            digest.update(source.read_bytes())
        self._folder = _folder(output) / digest.hexdigest()[:16]
        self._progress = progress
        self._writable = True
        if self._folder.exists():
            progress.note("Resuming from the stages that an earlier run finished.")
        else:
            discard_journal(output)

    def recall(self, stage: str) -> Tensors | None:
        try:
            return load(self._decrypt((self._folder / stage).read_bytes()))
        except (OSError, SafetensorError):
            return None

    def keep(self, stage: str, tensors: Tensors) -> Tensors:
        try:
            if self._writable:
                write_file(self._folder / stage, self._encrypt(save(tensors)))
        except OSError as error:
            self._writable = False
            self._progress.note(f"This export cannot be resumed if it is interrupted: {error}.")
        return tensors

    def once(self, stage: str, compute: Callable[[], Tensors]) -> Tensors:
        return self.recall(stage) or self.keep(stage, compute())

    def _encrypt(self, data: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + _xor_keystream(data, self._key + nonce) if self._key else data

    def _decrypt(self, data: bytes) -> bytes:
        return _xor_keystream(data[_NONCE_BYTES:], self._key + data[:_NONCE_BYTES]) if self._key else data


def _xor_keystream(data: bytes, seed: bytes) -> bytes:
    """Applies SHAKE-256 as a stream cipher."""
    keystream = hashlib.shake_256(seed).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(keystream, np.uint8)).tobytes()
