"""Bundles that are whole by their checksums, and differ from the one that they are made from."""

import shutil
from dataclasses import replace

from pydantic import RootModel

from dsa_edge.bundle.store import BUNDLE, PROFILES_FOLDER


def resealed(source, /, folder, files, format_version=None, **entries):
    """A copy without profiles, in which `files` have other bytes, and the index has these `entries`."""
    index = BUNDLE.read_index(source)  # as it is stored, since opening it would lift it to the present format
    del index["files"]
    version = index.pop("format_version")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(PROFILES_FOLDER, BUNDLE.index))
    for name, data in files.items():
        (folder / name).write_bytes(data)
    replace(BUNDLE, version=format_version or version).seal(folder, RootModel(index | entries))
    return folder
