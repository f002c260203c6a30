"""Mixtures of experts: their checkpoints, their export, and what their steps are counted to cost."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import dsa_edge
from dsa_edge import DsaEdgeError
from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.plan import LaunchRecorder, MemoryPlan
from dsa_edge.backends.running import score
from dsa_edge.backends.step_costs import BOUND_BY_MEMORY, ON_A_GPU
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.blocks.experts import Experts
from dsa_edge.description.tensors import total_bytes
from dsa_edge.evaluate.shapes import as_exported
from dsa_edge.export import needs, pipeline
from dsa_edge.export.model import network, stack
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.linear import PackedLinear
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.preview import preview, source_architecture
from dsa_edge.export.recipe import load_recipe
from dsa_edge.export.source import calibration
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.launching import Buffer
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.runtime.costs import TrafficMeter
from tests.support.adapters import TOKENS, save_adapter
from tests.support.families import MIXTURES
from tests.support.tiny import TEXT, Listening, save_checkpoint

pytestmark = pytest.mark.usefixtures("one_draft_pass")

QWEN3_30B = {
    **{"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 40960},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    **{"intermediate_size": 6144, "rope_theta": 1e6, "router_aux_loss_coef": 0.001, "mlp_only_layers": []},
}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory, recipe):
    """A lossy export, with the source and what export said. No row chooses the last routed expert."""
    folder = tmp_path_factory.mktemp("mixture")
    model = save_checkpoint(folder / "model", **MIXTURES["granite moe"])
    pipeline.export(str(folder / "model"), folder / "bundle", recipe, progress=(progress := Listening()))
    return open_bundle(folder / "bundle"), model, progress.notes


def apart(bundle, name):
    """Returns a stack's experts, each as a matrix by itself."""
    projection = bundle.manifest.architecture.projections[name]
    stored = {key: bundle.graph.weights[f"{name}.{key}"] for key in projection.matrix_tensors()}
    return [
        PackedLinear({f"w.{key}": array[expert] for key, array in stored.items()}, "w", projection.format)
        for expert in range(projection.experts)
    ]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("product", ["product", "planes_product", "int8_product"])
def test_a_stack_gives_what_its_experts_do_one_by_one(mixture, monkeypatch, product, trained):
    name = "layers.1.expert_gate_up"
    bundle = mixture[0]
    projection = bundle.manifest.architecture.projections[name]
    monkeypatch.setattr(stack, "_UNPACKED", 2 * projection.inputs * projection.outputs)
    whole, experts = stack.PackedStack(bundle.graph.weights, name, projection), apart(bundle, name)
    random = torch.Generator().manual_seed(0)
    kinds = ("scales", "mean", "bias") if trained else ()
    for kind in kinds:
        values = whole.unfreeze(kind).data
        values += 0.1 * torch.randn(values.shape, generator=random)
        for expert, own in zip(experts, values, strict=True):
            expert.unfreeze(kind).data.copy_(own)
    for linear in (whole, *experts) if trained else ():
        linear.drop_matrices()
    chosen = torch.tensor([[[6, 0], [1, 6], [5, 0], [0, 6]]])  # of one run of experts none, and of another only one
    routing = stack.Routing(chosen, torch.ones(1, 4, 2), torch.zeros(1, 4, 7))
    x = torch.randn(1, 4, 2, projection.inputs, generator=random)

    def taken(linear, centred):
        return linear.spread(centred) if product == "planes_product" else centred

    found = getattr(whole, f"pairs_{product}")(taken(whole, whole.centre_pairs(x, routing)), routing).flatten(0, 2)
    pairs = zip([experts[index] for index in chosen.flatten()], x.flatten(0, 2), strict=True)
    expected = torch.stack([getattr(one, product)(taken(one, one.centre(row))) for one, row in pairs])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for index, expert in enumerate(experts):
        for key, array in expert.tensors().items():
            np.testing.assert_allclose(whole.tensors()[key][index], array, atol=1e-5)
    if trained and product != "int8_product":
        (found.square().sum() + expected.square().sum()).backward()
        for kind in ("scales", "bias"):
            own = [expert.unfreeze(kind) for expert in experts]
            gradients = torch.stack([torch.zeros_like(one) if one.grad is None else one.grad for one in own])
            torch.testing.assert_close(whole.unfreeze(kind).grad, gradients, atol=1e-3, rtol=1e-4)


def test_an_expert_that_met_no_token_is_counted_and_still_gets_sound_codes(mixture):
    bundle, _, notes = mixture
    assert any(note.startswith("2 experts met fewer than 32 calibration tokens") for note in notes)
    source = open_checkpoint(bundle.manifest.source.model).load().layers[0]
    x = torch.randn(200, 96, generator=torch.Generator().manual_seed(0))
    for name in ("expert_gate_up", "expert_down"):
        pairs = zip(source.linears[name].members, apart(bundle, f"layers.0.{name}"), strict=True)
        errors = [
            (ours(own) - theirs(own)).norm() / theirs(own).norm()
            for theirs, ours in pairs
            for own in [x[:, : theirs.weight.shape[1]]]
        ]
        assert max(errors) < 0.15 and errors[-1] < 1.5 * np.median(errors)
        assert (bundle.graph.weights[f"layers.0.{name}.saliency"] > 0).all()


def test_torch_the_lowering_and_the_kernels_count_the_same_rate_of_a_tokens_own_experts(mixture, gpu):
    bundle = mixture[0]
    sparsity = bundle.manifest.sparsity("adaptive")
    tokens = bundle.expected().tokens[:40]
    gate = Gate(sparsity.threshold)
    PackedNetwork(bundle.graph.weights, bundle.manifest.architecture)(torch.tensor([tokens]), gate)
    assert float(gate.activation_rate()) == pytest.approx(sparsity.rate, abs=0.04)
    for backend in (OrtBackend(bundle.graph, 64, exact=True), CudaBackend(bundle.graph, 64, gpu)):
        rates = score(backend, tokens, 1, sparsity)[1]
        assert (rates[0], rates[1:].mean()) == (1, pytest.approx(float(gate.activation_rate()), abs=0.01))
        assert check_outputs(backend, bundle.expected()).ok


def test_a_weak_expert_is_read_in_fewer_bits(mixture):
    bundle = mixture[0]
    kept = []

    class Watching(Gate):
        def observe(self, projection, scores, keep, row_bytes):
            if "expert" in projection:
                kept.append(keep.unflatten(-1, (3, -1)).float().mean(dim=(0, 1, 3)))

    tokens = torch.tensor([bundle.expected().tokens])
    PackedNetwork(bundle.graph.weights, bundle.manifest.architecture)(
        tokens, Watching(bundle.manifest.sparsity().threshold)
    )
    strongest, _, weakest = torch.stack(kept).mean(dim=0)
    assert strongest > weakest + 0.1


def test_a_large_mixture_is_exported_alike_without_holding_its_experts(mixture, tmp_path, recipe, monkeypatch, command):
    monkeypatch.setattr(network, "LARGE_WEIGHTS", 0)
    monkeypatch.setattr(stack, "_MOST_KEPT", 0)
    monkeypatch.setattr(calibration, "_MOST_HELD", 0)
    monkeypatch.setattr(calibration, "with_all_layers", None)
    (tmp_path / "text").write_text(TEXT.read_text()[:1200])
    source = mixture[0].manifest.source.model
    stopped = Listening("Quantizing the layers")
    with pytest.raises(KeyboardInterrupt):
        pipeline.quantize(source, tmp_path / "q", recipe, tmp_path / "text", progress=stopped)
    pipeline.quantize(source, tmp_path / "q", recipe, tmp_path / "text", progress=(progress := Listening()))
    said = " ".join(stopped.notes + progress.notes)
    assert "Resuming" in said and "too large to write more" in said and "experts met fewer" in said
    manifest = pipeline.export(str(tmp_path / "q"), tmp_path / "out")
    assert manifest.calibration.sampled_tokens == 0 and manifest.ladder[0].kl < 2 * mixture[0].manifest.ladder[0].kl
    assert "3 of 7, and 0 shared" in command("inspect", tmp_path / "out").stdout


def test_each_layout_of_a_checkpoints_experts_is_read(tmp_path):
    model = save_checkpoint(tmp_path, **MIXTURES["qwen3 moe"])
    file = tmp_path / "model.safetensors"
    apart = load_file(file)
    assert "model.layers.1.mlp.experts.6.up_proj.weight" in apart
    fused = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    transposed = {name: tensor.mT.contiguous() if tensor.ndim == 3 else tensor for name, tensor in fused.items()}
    for tensors in (apart, fused, transposed):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
        loaded = open_checkpoint(str(tmp_path)).load()
        torch.testing.assert_close(loaded.logits(loaded(TOKENS)), model(TOKENS).logits.detach(), atol=1e-4, rtol=0)
    del apart["model.layers.2.mlp.experts.3.down_proj.weight"]
    save_file(apart, file)
    with pytest.raises(DsaEdgeError, match=r"lacks the tensor model\.layers\.2\.mlp\.experts\.3\.down_proj\.weight"):
        open_checkpoint(str(tmp_path)).load()


def test_an_adapter_of_attention_runs_beside_the_experts(mixture, tmp_path, command):
    bundle = mixture[0]
    save_adapter(bundle.manifest.source.model, tmp_path / "lora", size=0.1, target_modules=["q_proj", "o_proj"])
    assert command("adapter", "add", bundle.path, "one", tmp_path / "lora").exit_code == 0
    with dsa_edge.load(bundle.path) as model:
        answers = [model.generate("Hello", max_tokens=8, adapter=name, logprobs=0) for name in ("", "one", "")]
    plain, adapted, again = ([token.logprob for token in answer.logprobs] for answer in answers)
    assert again == plain and adapted != pytest.approx(plain, abs=0.01)


def test_what_a_mixture_cannot_have_is_refused(mixture, tmp_path, command):
    source = mixture[0].manifest.source.model
    (tmp_path / "r.yaml").write_text("bypass: {use: always}")
    assert "cannot be pruned" in command("export", source, "-o", tmp_path / "out", "--keep", 0.8).stderr
    assert (
        "no block bypass" in command("export", source, "-o", tmp_path / "out", "--recipe", tmp_path / "r.yaml").stderr
    )
    assert "takes no profile" in command("profile", "add", mixture[0].path, "x", "--text", TEXT).stderr


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_checkpoint_in_fp8_or_mxfp4_is_told_what_to_bring(tmp_path, command, method):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B | {"quantization_config": {"quant_method": method}}))
    refusal = command("export", tmp_path, "-o", tmp_path / "out").stderr
    assert f"already quantized with {method.upper()}" in refusal and "bring the FP16 or BF16" in refusal


def test_qwen3_30b_is_planned_within_an_exports_memory_and_told_which_board_it_needs(tmp_path, command, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    source = source_architecture(str(tmp_path))
    planned = preview(source, load_recipe()).architecture
    assert (planned.layer_weights, planned.stored_weights) == (2_717_908_992, 29_896_998_912)
    assert planned.bits == pytest.approx(5, abs=0.01) and total_bytes(planned.tensors()) > 16 << 30
    assert needs.peak_memory(source, planned, load_recipe(), calibration.SamplingPlan(source, 0, 256)) < 16e9
    assert command("plan", tmp_path, "--device", "agx-orin-64").exit_code == 0
    advice = command("plan", tmp_path, "--device", "orin-nx-16").stdout
    assert "--device agx-orin-32" in advice and "--keep" not in advice
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 80 * 10**9))
    with pytest.raises(DsaEdgeError, match=r"needs more than 97\.\d GB of GPU memory, and this machine has 80\.0 GB"):
        needs.check_tuning_fits(planned)


def test_no_launch_of_a_model_past_16_gib_has_a_number_that_overflows():
    graph = Graph(as_exported("qwen3-30b-a3b"), {})
    plan = MemoryPlan(graph, 32768)
    for rows in (1, 16, plan.rows):
        launches = plan.launches(LaunchRecorder(16, 163 * 1024), 0, graph.decoder.calls, rows)
        arguments = [argument for launch in launches for argument in launch.arguments]
        assert max(one.address for one in arguments if isinstance(one, Buffer)) > 16 << 30
        assert max(one for one in arguments if isinstance(one, int)) < 2**31
        assert all(launch.grid[1] < 1 << 16 and launch.shared_bytes < 163 * 1024 for launch in launches)


def test_a_step_is_counted_by_the_experts_that_its_rows_touch(mixture):
    granite = Experts(layer=0, hidden=1024, neurons=512, routed=32, chosen=8)
    assert [round(8 * granite.touched(rows, True)) for rows in (1, 2, 4, 8)] == [8, 12, 18, 24]
    manifest = mixture[0].manifest
    architecture = manifest.architecture
    stored = total_bytes(
        {name: spec for name, spec in architecture.tensors().items() if ".expert_" in name and "norm" not in name}
    )
    own = architecture.expert_bytes()[0]
    assert 7 * own == 3 * stored
    meter = TrafficMeter(manifest)
    as_dense = TrafficMeter(manifest)
    as_dense._touched = lambda rows, successive: 1.0
    batch = [Span([1], 9, Sparsity(), slot) for slot in range(4)]
    further = meter.step_bytes(batch, [1.0] * 4) - as_dense.step_bytes(batch, [1.0] * 4)
    assert further == pytest.approx(stored * (1 - (4 / 7) ** 4) - own)
    assert meter.step_bytes(batch[:1], [1.0]) == architecture.weight_bytes_read(1) + architecture.state_bytes_read(
        9, None
    )
    costs = meter.costs_at(BOUND_BY_MEMORY, batch[0])
    assert costs.verify[2] > BOUND_BY_MEMORY.verify[2] + 0.2


@pytest.mark.parametrize(
    ("costs", "timed_ms"),
    [
        (ON_A_GPU, {1: 1.28, 4: 3.07, 8: 4.70, 16: 5.76}),  # Granite 1B-A400M in `adaptive`, on 16 SMs
        (BOUND_BY_MEMORY, {1: 6.24, 4: 15.39, 8: 21.14, 16: 26.77}),  # and on 2 starved ones
    ],
)
def test_the_costs_of_a_mixtures_checks_are_those_that_were_timed(costs, timed_ms):
    granite = Experts(layer=0, hidden=1024, neurons=512, routed=32, chosen=8)
    costs = costs._replace(host=0)  # the times are the back end's alone
    costs = costs.with_experts(0.7, lambda rows: granite.touched(rows, True))
    for rows in (4, 8, 16):
        expected = timed_ms[rows] / timed_ms[1]
        assert costs.of_draft(rows - 1, 0.625) / costs.of_one_row(0.6) == pytest.approx(expected, rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tokens"), [("qwen3.5 moe", 49152), ("gemma4 moe", 16384)])
def test_a_mixture_is_tuned_and_its_drafts_change_no_dense_answer(tmp_path, quick_recipe, name, tokens):
    save_checkpoint(tmp_path / "model", **MIXTURES[name])
    (tmp_path / "r.yaml").write_text(Path(quick_recipe).read_text().replace("windows: 3", "windows: 18"))
    pipeline.export(str(tmp_path / "model"), tmp_path / "out", str(tmp_path / "r.yaml"), max_kl=0.5)
    pipeline.tune(tmp_path / "out", tmp_path / "tuned", tokens=tokens, max_kl=0.5)
    before, tuned = (open_bundle(tmp_path / folder).graph.weights for folder in ("out", "tuned"))
    changed = (before["layers.1.expert_down.saliency"] != tuned["layers.1.expert_down.saliency"]).any(axis=1)
    assert changed.tolist()[:7] == [True] * 6 + [False]
    answers = []
    for speculate in ("off", "auto"):
        with dsa_edge.load(tmp_path / "tuned", mode="dense", speculate=speculate) as model:
            answers.append(model.generate("Hello", max_tokens=12, ignore_eos=True).usage.tokens)
    assert answers[0] == answers[1]
