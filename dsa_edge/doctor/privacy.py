"""Taking this machine's name and its users' paths out of a report."""

import json
import os
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import dsa_edge
from dsa_edge.bundle.store import BUNDLE
from dsa_edge.files import cache_folder

_HOMES = [f"/{name}(?=/)" for name in ("home", "root", "Users", "media")]  # a disk is mounted under its user's name
_HOMES.append("~(?=/)")
_REST_OF_PATH = r"(?:/[^\s'\"`,;:)]*)?"
_START, _END = r"(?<![\w.>/-])", r"(?![\w-]|\.\w)"


class Redactor:
    """A known folder becomes a word such as <bundle>, and any other path in a home folder goes whole."""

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
            self._rules.append(
                (f"{_START}(?:{re.escape(host)}|{re.escape(host.partition('.')[0])})(?![\\w-])", "<host>")
            )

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
        """The same JSON value, with every string in it redacted."""
        if isinstance(value, Mapping):
            return {key: self(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self(each) for each in value]
        for pattern, word in self._rules if isinstance(value, str) else ():
            value = re.sub(pattern, word, value)
        return value
