import json
import re

import pytest

import dsa_edge
from dsa_edge.backends.check import check_outputs
from dsa_edge.bundle.store import open_bundle
from tests.support.released import BUNDLE_1


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["run"], ["activation-fixed", "agx-orin-25w", "cap", "efficient", "conservative"]),
        (["serve"], ["activation-fixed", "careful", "robot"]),
        (["export"], ["balanced", "compact", "keep40"]),
        (["inspect"], ["agx-orin-industrial", "orin-nano-8", "thor-t4000"]),
        (["power", "simulate"], ["activation-fixed", "orin-nano-8"]),
    ],
)
def test_help_lists_the_valid_names_unbroken(command, words, names):
    assert set(names) <= set(re.findall(r"[\w-]+", command(*words, "--help").stdout))


def test_the_cache_type_can_be_chosen_for_any_bundle(start_backend):
    bundle = open_bundle(BUNDLE_1, "int8")
    backend = start_backend(bundle.graph, 64)
    plain = start_backend(open_bundle(BUNDLE_1).graph, 64)
    agreement = check_outputs(backend, bundle.expected())
    assert agreement.ok and 0 < abs(agreement.kl - check_outputs(plain, bundle.expected()).kl) < 1e-3


def test_the_cache_type_reaches_the_memory_plan_and_a_wrong_one_is_refused(command):
    def cache_bytes(*words):
        return json.loads(command("inspect", BUNDLE_1, "--device", "orin-nano-8", "--json", *words).stdout)["fit"][
            "needed"
        ]["cache"]

    assert (cache_bytes(), cache_bytes("--cache", "fp16")) == (2 * 640 * (64 + 16),) * 2
    assert cache_bytes("--cache", "int8") == 2 * 640 * (32 + 4 + 16)
    assert command("run", BUNDLE_1, "Hi", "--cache", "int8", "--max-tokens", 2).exit_code == 0
    with pytest.raises(dsa_edge.DsaEdgeError, match=r"no cache type 'int4'.*Choose one of fp16, int8"):
        dsa_edge.load(BUNDLE_1, cache="int4")
