import os
import signal

import pytest

from dsa_edge.bundle.store import TEMPLATE_FILE, open_bundle
from dsa_edge.deploy.service import Client, SmokeTest
from dsa_edge.errors import DsaEdgeError
from tests.support.bundles import resealed
from tests.support.released import BUNDLE_1
from tests.support.serving import daemon_process, hello

NO_THINKING = b"{% if enable_thinking is not false %}{{ raise_exception('It would think.') }}{% endif %}"


def test_the_client_finds_a_real_daemon_s_port_and_key_and_reports_its_silence(tmp_path):
    environment = os.environ | {"DSA_EDGE_API_KEY": "overridden"}
    template = NO_THINKING + (BUNDLE_1 / TEMPLATE_FILE).read_bytes()
    bundle = open_bundle(resealed(BUNDLE_1, tmp_path / "bundle", {TEMPLATE_FILE: template}))
    with daemon_process(bundle, "--api-key=a=b c", "--context", "256", env=environment) as (daemon, http):
        client = Client.of_process(daemon.pid)
        assert (client.option("--context"), client.option("--power")) == ("256", None)
        body = hello(SmokeTest().question, max_tokens=32, chat_template_kwargs={"enable_thinking": False})
        reply = http.post("/v1/chat/completions", json=body, headers={"Authorization": "Bearer a=b c"}).json()
        assert client.ask(SmokeTest(), chat=True) == reply["choices"][0]["message"]["content"].strip()
        assert client.ask(SmokeTest(), chat=False) and client.status()["ready"]
        with pytest.raises(DsaEdgeError, match=r"status 400: .*256"):
            client.ask(SmokeTest("x y " * 300), chat=True)
        daemon.send_signal(signal.SIGSTOP)
        with pytest.raises(DsaEdgeError, match=r"did not answer within 0\.1 s"):
            client.ask(SmokeTest(timeout_s=0.1), chat=True)
    with pytest.raises(DsaEdgeError, match="has exited"):
        Client.of_process(daemon.pid)
