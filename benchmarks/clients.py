"""Runs agent frameworks against the daemon, unchanged but for its address. A scripted model calls their tool.

PYTHON is that of an environment with openai-agents, livekit-agents and livekit-plugins-openai.
"""

import subprocess
from collections.abc import Sequence
from typing import Any
from unittest import mock

import click
import client_programs
from client_programs import ANSWER, ORDER, RESULT

from dsa_edge.bundle.store import open_bundle
from tests.support import scripted
from tests.support.released import BUNDLE_1

CALL = '<tool_call>\n{"name": "go_to", "arguments": {"aisle": 7}}\n</tool_call>'


class CallingBackend(scripted.ScriptedBackend):
    """Calls the tool, and answers once the prompt has both the order and the tool's result."""

    def prefill(self, tokens: Sequence[int], *rest: Any) -> Any:
        prompt = self._tokenizer.spell(tokens)
        self.wants = ANSWER if ORDER in prompt and RESULT in prompt else CALL
        return super().prefill(tokens, *rest)


@click.command(help=__doc__)
@click.argument("python")
def main(python: str) -> None:
    bundle = scripted.rewritten(open_bundle(BUNDLE_1), scripted.FORMS["tagged"])
    with mock.patch.object(scripted, "ScriptedBackend", CallingBackend), scripted.scripted_daemon(bundle) as served:
        raise SystemExit(subprocess.call([python, client_programs.__file__, served.url]))


if __name__ == "__main__":
    main()
