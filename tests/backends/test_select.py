import pytest

from dsa_edge import DsaEdgeError, errors
from dsa_edge.backends import select


def test_only_auto_falls_to_the_cpu_and_it_warns(bundle, monkeypatch, caplog):
    monkeypatch.setattr(select, "why_no_cuda", lambda: "the driver is asleep")
    assert select.open_on_bundle("auto", bundle, 8).name == "onnxruntime"
    assert [(record.levelname, "asleep" in record.message) for record in caplog.records] == [("WARNING", True)]
    for name, sms in (("cuda", None), ("tensorrt", None), ("auto", 8)):
        with pytest.raises(DsaEdgeError, match="needs a GPU, but the driver is asleep"):
            select.check_backend(name, sms)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(DsaEdgeError, match="'cpu' extra"):
        select.check_backend("onnxruntime")
