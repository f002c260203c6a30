"""What export does to fit a large model into a workstation, and what it says that it needs."""

import re

import numpy as np
import pytest
import torch

from dsa_edge.bundle.store import open_bundle
from dsa_edge.export import needs, pipeline
from dsa_edge.export.compression import compress
from dsa_edge.export.device import generator
from dsa_edge.export.model import network as networks
from dsa_edge.export.model.linear import Int8Linear, Linear
from dsa_edge.export.output import Quantized
from dsa_edge.export.source import calibration
from dsa_edge.export.source.calibration import SamplingPlan
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.progress import SILENT
from tests.support.operators import assert_close
from tests.support.tiny import Listening


def test_memory_disk_and_time_are_said_before_any_stage(checkpoint, quick_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(needs, "available_host_bytes", lambda: 10**8)
    pipeline.export(str(checkpoint), tmp_path / "out", quick_recipe, progress=(progress := Listening()))
    said = "\n".join(progress.events[: progress.events.index("Calibrating")])
    disk = float(re.search(r"needs about \d+ MB of (?:GPU )?memory.* ([\d.]+) MB of disk", said)[1])
    assert disk == pytest.approx(open_bundle(tmp_path / "out").files["weights.bin"] / 1e6, abs=0.06)
    assert "a whole export takes about" in said
    assert ("only 100 MB of memory is free" in said) != torch.cuda.is_available()


def test_a_table_in_pieces_gives_what_the_whole_does(checkpoint, quick_recipe, tmp_path, monkeypatch):
    pipeline.quantize(str(checkpoint), tmp_path / "whole", quick_recipe)
    monkeypatch.setattr(compress, "TABLE_PIECE", 96 * 100)
    monkeypatch.setattr(compress, "is_large", lambda _: True)
    pipeline.quantize(str(checkpoint), tmp_path / "pieces", quick_recipe)
    whole, pieces = (Quantized.load(tmp_path / name).tensors for name in ("whole", "pieces"))
    for name, array in whole.items():
        np.testing.assert_allclose(pieces[name], array, 0, 1e-6 * (array.dtype.kind == "f"), err_msg=name, strict=True)


def test_an_int8_matrix_gives_nearly_the_same_product():
    weight, x = torch.randn(3000, 512, generator=generator(0)), torch.randn(2, 3, 512, generator=generator(1))
    weight[0], weight[1] = 0, weight[1] * 30
    linear = Linear(weight, bias=torch.linspace(-30, 30, 3000))
    assert_close(Int8Linear(linear)(x).numpy(), linear(x).numpy(), 0.02)


@torch.no_grad()
def test_a_large_model_writes_in_int8_and_in_batches_that_fit(checkpoint, monkeypatch):
    network = open_checkpoint(str(checkpoint)).load()
    plan, seeds, architecture = (
        SamplingPlan(network.architecture, 40, 6),
        torch.arange(160).view(40, 4),
        network.architecture,
    )
    monkeypatch.setattr(calibration, "CACHE_BYTES", 15 * 2 * 2 * 6 * 64 * 4)
    assert (plan.batch, plan.weight_bytes) == (40, 4 * architecture.layer_weights)
    monkeypatch.setattr(calibration, "_MOST_SAMPLES", 15)
    exact = plan.write(network, seeds, generator(0), SILENT)
    monkeypatch.setattr(calibration, "_MOST_SAMPLES", 64)
    monkeypatch.setattr(networks, "LARGE_WEIGHTS", 0)
    rounded = plan.write(network, seeds, generator(0), SILENT)
    assert (plan.batch, plan.nbytes) == (15, architecture.layer_weights + calibration.CACHE_BYTES)
    assert rounded[:, :4].equal(seeds) and 0.5 < (rounded == exact)[:, 4].float().mean() < 1
