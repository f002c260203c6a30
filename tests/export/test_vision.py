"""Vision-language models: with nothing lost to rounding, a bundle is the checkpoint and its processor."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dsa_edge import DsaEdgeError
from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.tensorrt.builder import build_engine
from dsa_edge.bundle.store import open_bundle
from dsa_edge.evaluate.quality import measure_quality, text_windows
from dsa_edge.export import pipeline
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.source.parity import check_parity
from dsa_edge.export.vision.encoder import Encoder
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.images.parts import ImageInput
from dsa_edge.runtime.images.scaling import make_picture, read_pixels
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts
from tests.support.operators import assert_close
from tests.support.seeing import RECIPE, picture, save_seeing
from tests.support.tensorrt import tensorrt_or_skip
from tests.support.tiny import TEXT, Listening, edit_json

pytestmark = pytest.mark.usefixtures("one_draft_pass")

IMAGES = [picture(131, 77), picture(40, 150, seed=1)]
PARTS = [{"type": "image", "image": IMAGES[0]}, {"type": "text", "text": "and"}, {"type": "image", "image": IMAGES[1]}]
MESSAGES = [{"role": "user", "content": [*PARTS, {"type": "text", "text": "Which is red?"}]}]
TYPED_BY = {"image_grid_thw", "image_position_ids"}  # the inputs of the families that are told which tokens are images


def source_inputs(bundle, processor):
    """What transformers' own processor makes of MESSAGES."""
    folder = Path(bundle.manifest.source.model).expanduser()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", eos_token="<|e|>")
    text = tokenizer.apply_chat_template(
        MESSAGES, chat_template=bundle.text.template, tokenize=False, add_generation_prompt=True
    )
    if bundle.manifest.architecture.vision.gemma_layers:
        inputs = dict(processor(IMAGES, return_tensors="pt"))
        marks = (f"<|image>{'<|image|>' * count}<image|>" for count in inputs.pop("num_soft_tokens_per_image"))
        spelled = re.sub(r"<\|image\|>", lambda _: next(marks), text)
        return inputs | {"input_ids": torch.tensor([tokenizer.encode(spelled)])}
    if not bundle.manifest.architecture.rope_axes:
        whole = transformers.Idefics3Processor(processor, tokenizer, image_seq_len=16)
        inputs = whole(text=text, images=IMAGES, return_tensors="pt")
        return {"input_ids": inputs["input_ids"], "pixel_values": inputs["pixel_values"]}
    inputs = dict(processor(IMAGES, return_tensors="pt"))  # Qwen3VLProcessor would want torchvision, for videos
    counts = iter((inputs["image_grid_thw"].prod(dim=1) // 4).tolist())
    tokens = [token for token in tokenizer.encode(text) for _ in range(next(counts) if token == 258 else 1)]
    return inputs | {"input_ids": torch.tensor([tokens])}


@torch.no_grad()
def source_logprobs(source, inputs, answer):
    tokens = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]])], dim=1)
    kinds = {"mm_token_type_ids": (tokens == 258).int()} if inputs.keys() & TYPED_BY else {}
    return source(**inputs | {"input_ids": tokens} | kinds).logits[0, -len(answer) :].log_softmax(dim=-1).numpy()


def answered(bundle, backend, speculate="off", **options):
    model = Model(bundle, Prompts(bundle, 400), Sparsity(), backend, speculate=speculate)
    return model.generate(MESSAGES, max_tokens=6, logprobs=20, logit_bias={257: -100, 258: -100}, **options)


def assert_follows(answer, expected, tolerance):
    for step, wanted in zip(answer.logprobs, expected, strict=True):
        tokens, got = zip(*step.top, strict=True)
        np.testing.assert_allclose(got, wanted[list(tokens)], atol=tolerance)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4", "gemma4_bidirectional"])
def test_two_images_of_different_sizes_give_transformers_logits(export_seeing, family, start_backend):
    bundle, source, processor = export_seeing(family)
    backend, inputs = start_backend(bundle.graph, 400), source_inputs(bundle, processor)
    answer = answered(bundle, backend)
    assert answer.usage.prompt_tokens == inputs["input_ids"].numel()
    assert answer.usage.image_tokens == (inputs["input_ids"] == 258).sum()
    assert_follows(
        answer, source_logprobs(source, inputs, answer.usage.tokens), 1e-4 if backend.name == "onnxruntime" else 2e-2
    )


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("start_backend", ["lowering", "cuda-emulated", "cuda-real_gpu"], indirect=True)
def test_so_does_a_mixture_of_experts(export_seeing, family, start_backend):
    test_two_images_of_different_sizes_give_transformers_logits(export_seeing, family, start_backend)


def test_smolvlm_is_idefics3_under_another_name(export_seeing):
    """So what the back ends give for that bundle holds for this one."""
    bundle, source, processor = export_seeing("smolvlm")
    twin = export_seeing("idefics3")[0]
    assert bundle.manifest.architecture == twin.manifest.architecture
    assert (bundle.path / "weights.bin").read_bytes() == (twin.path / "weights.bin").read_bytes()
    answer = answered(bundle, OrtBackend(bundle.graph, 400, exact=True))
    assert_follows(answer, source_logprobs(source, source_inputs(bundle, processor), answer.usage.tokens), 1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4"])
def test_frames_have_the_processors_pixels_and_every_encoder_agrees(export_seeing, family):
    (bundle, _, processor), random = export_seeing(family), np.random.default_rng(0)
    architecture = bundle.manifest.architecture
    for size in [(48, 48), (1, 1), (300, 4), (143, 145), *random.integers(5, 400, (12, 2)).tolist()]:
        image = picture(*size)
        cut = make_picture(architecture.vision, *read_pixels(architecture.vision, ImageInput(image, "it", "auto")))
        frames = [frame.result().pixels for frame in cut.frames]
        theirs = processor([image], do_rescale=False, do_normalize=False, return_tensors="np")
        if family == "qwen3_vl":
            _, rows, columns = theirs["image_grid_thw"][0]
            patches = theirs["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 6, 6)[:, :, :, :, :, 0]
            wanted = patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(1, 6 * rows, 6 * columns, 3)
        elif family == "gemma4":
            columns, rows = theirs["image_position_ids"][0].max(axis=0) + 1
            patches = theirs["pixel_values"][0, : rows * columns].reshape(rows, columns, 4, 4, 3)
            wanted = patches.transpose(0, 2, 1, 3, 4).reshape(1, 4 * rows, 4 * columns, 3)
        else:
            wanted = theirs["pixel_values"][0].transpose(0, 2, 3, 1)
        np.testing.assert_array_equal(frames, wanted, size)
    exact, quick = (OrtBackend(bundle.graph, 8, exact=exact).encode(frames[0]) for exact in (True, False))
    in_torch = Encoder.of_bundle(bundle.graph.weights, architecture)(frames[0]).flatten(1).numpy()
    assert_close(in_torch, exact[:, : architecture.embedding_width - architecture.layer_width], 1e-4)
    assert_close(quick, exact, 0.05)


def test_qwen2_5_vl_is_read_as_it_is_published(export_seeing, tmp_path):
    """Its config is flat, and has an older name for RoPE's kind."""
    bundle = export_seeing("qwen2_5_vl")[0]
    folder = shutil.copytree(Path(bundle.manifest.source.model).expanduser(), tmp_path / "flat")
    nested = open_checkpoint(str(folder))
    settings = json.loads((folder / "config.json").read_text())
    text = settings.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (folder / "config.json").write_text(json.dumps(text | settings))
    flat = open_checkpoint(str(folder))
    assert "visual.merger.ln_q.weight" in load_file(folder / "model.safetensors")
    assert flat.architecture == nested.architecture and flat.config.unknown_keys() == []
    assert flat.config.rope_axes() == nested.config.rope_axes()
    check_parity(flat, flat.load())


def test_the_graph_passes_the_checker_and_builds_an_engine(export_seeing):
    bundle = export_seeing("qwen3_vl")[0]
    onnx.checker.check_model(bundle.path / "model.onnx")
    tensorrt_or_skip()
    layers = build_engine(bundle.graph)[1]
    assert layers == {"Embed": 1, "SparseLinear": 8, "SparseAttention": 2, "AddFeatures": 2, "Head": 1}


@pytest.mark.parametrize("sees", [True, False])
def test_gemma_4s_sound_is_left_out_and_named(tmp_path, sees):
    source, _ = save_seeing(tmp_path, "gemma4")
    unused = "model.audio_tower.output_proj.weight", "model.language_model.layers.3.self_attn.k_proj.weight"
    save_file(load_file(tmp_path / "model.safetensors") | {name: torch.ones(2, 2) for name in unused}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", audio_config={"num_hidden_layers": 1, "hidden_size": 64})
    if not sees:
        edit_json(tmp_path / "config.json", vision_config=None)
    opened = open_checkpoint(str(tmp_path), progress := Listening())
    network = opened.load()
    check_parity(opened, network)
    assert progress.notes == ["The export leaves out sound."]
    assert bool(network.architecture.vision) == sees and opened.config.unknown_keys() == []
    tokens = torch.arange(40)[None]
    torch.testing.assert_close(network.logits(network(tokens)), source(tokens).logits, atol=1e-4, rtol=0)


def test_text_alone_is_scored_against_the_source(seeing):
    assert measure_quality(seeing, text_windows(seeing, TEXT, 64, 2), Sparsity(), "onnxruntime").kl < 0.005


def test_an_adapter_of_the_encoder_and_of_the_text_model_is_merged(tmp_path):
    source, _ = save_seeing(tmp_path / "base", "idefics3")
    adapted = peft.get_peft_model(source, peft.LoraConfig(target_modules=["q_proj", "proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(tmp_path / "base", tmp_path / "merged"))
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    base, ours, theirs = (open_checkpoint(str(tmp_path / name)) for name in ("base", "adapter", "merged"))
    for name in ("vision.layers.1.qkv.units", "vision.connectors.0.out.units"):
        np.testing.assert_allclose(ours.vision_tensors()[name], theirs.vision_tensors()[name], rtol=1e-5)
        assert not np.allclose(ours.vision_tensors()[name], base.vision_tensors()[name])
    torch.testing.assert_close(*(one.load().layers[1].linears["qkv"].weight for one in (ours, theirs)))
    check_parity(ours, ours.load())

    settings = json.loads((tmp_path / "base/preprocessor_config.json").read_text())
    (tmp_path / "base/processor_config.json").write_text(json.dumps({"image_processor": settings}))
    (tmp_path / "adapter/preprocessor_config.json").write_text(json.dumps(settings | {"do_image_splitting": False}))
    assert base.architecture.vision.framing.split
    assert not open_checkpoint(str(tmp_path / "adapter")).architecture.vision.framing.split


def test_a_users_images_calibrate_and_tune_it_and_drafts_change_no_answer(tmp_path):
    source, _ = save_seeing(tmp_path / "model", "qwen3_vl")
    with torch.no_grad():
        for weight in source.model.language_model.layers.parameters():
            weight += 0.01 * torch.randn_like(weight)  # off INT4's grid, so that calibration matters
    source.save_pretrained(tmp_path / "model")
    (folder := tmp_path / "photos").mkdir()
    IMAGES[0].save(folder / "a.JPG")
    (folder / "._a.JPG").write_bytes(b"a resource fork")
    (recipe := tmp_path / "r.yaml").write_text(RECIPE)
    for name, images in {"drawn": None, "own": folder}.items():
        pipeline.export(str(tmp_path / "model"), tmp_path / name, str(recipe), images=images)
    drawn, own = (open_bundle(tmp_path / name) for name in ("drawn", "own"))
    assert drawn.manifest.calibration.images_sha256 is None and own.manifest.calibration.images_sha256
    assert not np.array_equal(*(one.graph.weights["layers.1.down.codes"] for one in (drawn, own)))

    pipeline.tune(own.path, tmp_path / "tuned", tokens=40 * 96, images=folder)
    tuned = open_bundle(tmp_path / "tuned")
    assert "pictures" in {comparison.text for comparison in tuned.manifest.tuning.comparisons}
    assert np.array_equal(*(one.graph.weights["vision.patches.levels"] for one in (tuned, own)))
    backend = OrtBackend(tuned.graph, 400, exact=True)
    plain = Model(tuned, Prompts(tuned, 400), Sparsity(), backend, speculate="off").generate(MESSAGES, max_tokens=40)
    drafted = Model(tuned, Prompts(tuned, 400), Sparsity(), backend, speculate="auto").generate(MESSAGES, max_tokens=40)
    assert drafted.usage.tokens == plain.usage.tokens and drafted.usage.steps < plain.usage.steps


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_the_stored_outputs_catch_a_back_end_whose_encoder_is_wrong(export_seeing, family, monkeypatch):
    bundle = export_seeing(family)[0]
    backend = OrtBackend(bundle.graph, 64, exact=True)
    sound = check_outputs(backend, bundle.expected())
    assert sound.ok and sound.encoder_error < 1e-4
    encode = backend.encode
    for fault in (lambda frame: encode(frame[..., ::-1]), lambda frame: encode(frame) * np.nan):
        monkeypatch.setattr(backend, "encode", fault)
        assert not check_outputs(backend, bundle.expected()).ok


def test_what_export_cannot_use_is_named(seeing, checkpoint, tmp_path):
    model = shutil.copytree(Path(seeing.manifest.source.model).expanduser(), tmp_path / "model")

    def refused(message, source=model, **options):
        with pytest.raises(DsaEdgeError, match=message):
            pipeline.export(str(source), tmp_path / "out", progress=(progress := Listening()), **options)
        assert not any("Warning" in note for note in progress.notes)

    (folder := tmp_path / "photos").mkdir()
    refused("holds no JPEG", images=folder)
    (folder / "cut.png").write_bytes(b"\x89PNG")
    refused("cut.png is not a JPEG, PNG, WebP, GIF, BMP or TIFF image, or is cut", images=folder)
    refused("reads text only", checkpoint, images=folder)
    edit_json(model / "preprocessor_config.json", max_image_size={"longest_edge": 24})
    refused("tiles of 24 pixels")
    (model / "preprocessor_config.json").unlink()
    refused("lacks its preprocessor_config.json")
    encoder = json.loads((model / "config.json").read_text())["vision_config"]
    edit_json(model / "config.json", vision_config=encoder | {"hidden_act": "relu"})
    refused("vision_config with hidden_act = 'relu'")
