import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.serving import CHAT


def test_openapi_describes_the_bodies(served):
    document = served.http.get("/openapi.json").json()
    body = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    described = document["components"]["schemas"][body["$ref"].removeprefix("#/components/schemas/")]
    assert described["properties"]["top_p"]["maximum"] == 1


@pytest.mark.slow
def test_schemathesis_gets_no_server_error(served, tmp_path):
    words = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json", "--seed", "0"]
    words += ["--checks", "not_a_server_error", "--max-examples", "15", "--phases", "fuzzing"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert served.manager.ready
