import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dsa_edge
from dsa_edge import DsaEdgeError
from dsa_edge.bundle.store import open_bundle
from dsa_edge.export.pipeline import export
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support.tiny import TEMPLATE, byte_tokenizer, edit_json, save_checkpoint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "architecture 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"model_type": "gpt_oss"}, "architecture 'gpt_oss'"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling of type 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"intermediate_size": 100}, "intermediate_size = 100.*multiple of 32"),
        ({"num_key_value_heads": 4}, "num_attention_heads = 6"),
        ({"hidden_size": "wide"}, "hidden_size: Input should be a valid integer"),
        ({"eos_token_id": "</s>"}, "config.json is invalid: eos_token_id"),
        ({"vocab_size": 200}, "tokenizer has 258 tokens"),
    ],
)
def test_what_is_not_supported_is_named(checkpoint_copy, changes, message):
    edit_json(checkpoint_copy / "config.json", **changes)
    with pytest.raises(DsaEdgeError, match=message):
        open_checkpoint(str(checkpoint_copy))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("cut", [True, False])
def test_a_cut_or_missing_file_is_named(checkpoint_copy, name, cut):
    path = checkpoint_copy / name
    path.write_bytes(path.read_bytes()[:-50]) if cut else path.unlink()
    with pytest.raises(DsaEdgeError, match=name):
        open_checkpoint(str(checkpoint_copy)).load()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
        ("model.norm.weight", torch.ones(5), r"is \[5\], but config.json implies \[96\]"),
        ("model.norm.weight", torch.full((96,), torch.nan), "NaN"),
        ("model.norm.weight", torch.ones(96, dtype=torch.int8), "torch.int8"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(192), "q_proj.bias"),
        ("lm_head.weight", torch.ones(259, 96), "tie_word_embeddings"),
    ],
)
def test_no_tensor_is_guessed_or_ignored(checkpoint_copy, name, tensor, message):
    path = checkpoint_copy / "model.safetensors"
    save_file(
        {key: value.clone() for key, value in (load_file(path) | {name: tensor}).items() if value is not None}, path
    )
    with pytest.raises(DsaEdgeError, match=message):
        open_checkpoint(str(checkpoint_copy)).load()


def test_bf16_weights_and_the_older_config_keys_give_the_same_model(tmp_path):
    model = save_checkpoint(tmp_path, dtype=torch.bfloat16, rope_theta=777.0)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("rope_parameters", None)
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 777.0, "rope_scaling": None}), "utf-8-sig")
    network, tokens = open_checkpoint(str(tmp_path)).load(), torch.arange(40)[None]
    hidden = network.embedding[tokens]
    for layer in network.layers:
        hidden = layer(hidden)
    torch.testing.assert_close(network.logits(hidden), model(tokens).logits)


def test_the_template_and_every_stop_token_are_found(checkpoint_copy):
    edit_json(checkpoint_copy / "generation_config.json", eos_token_id=[3, "256"])
    assert open_checkpoint(str(checkpoint_copy)).text.template == TEMPLATE
    (checkpoint_copy / "chat_template.jinja").write_text("newer")
    opened = open_checkpoint(str(checkpoint_copy))
    assert (opened.text.template, opened.stop_tokens) == ("newer", [3, 256, 257])


@pytest.mark.parametrize(("window", "sliding"), [(128, 128), (640, None), (None, None)])
def test_a_window_slides_unless_it_holds_the_whole_context(checkpoint_copy, window, sliding):
    edit_json(checkpoint_copy / "config.json", model_type="mistral", sliding_window=window)
    architecture = open_checkpoint(str(checkpoint_copy)).architecture
    assert [block.window for block in architecture.blocks[::2]] == [sliding] * 2 and architecture.max_context == 640


def with_tokens(folder, *special):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("turn", "stops"),
    [
        ("{{ m.content }}<|over|>\n", [257, 258]),
        ("{{ m.content | trim }} \n<|over|>{% if loop.last %}{{ eos_token }}{% endif %}", [257, 258]),
        ("<|over|>{{ m.role }}: {{ m.content }}\n", [257, 258]),  # only the next turn's start ends an answer
        ("{{ m.content }}{{ '<|over|>' if m.role == 'user' else eos_token }}", [257]),
        ("{{ m.content | lower }}{{ eos_token if loop.last else '<|over|>' }}", [257, 258]),
        ("{{ m.content if messages[0].role == 'system' else raise_exception('no') }}<|over|>", [257, 258]),
        ("{{ tools | length }}{{ m.content }}<|over|>", [257, 258]),
        ("{{ m.role }}: {{ m.content }}\n", [257]),
        ("{{ raise_exception('no') }}", [257]),
    ],
)
def test_the_token_with_which_the_template_ends_an_answer_stops_one(checkpoint_copy, turn, stops):
    with_tokens(checkpoint_copy, "<|over|>")
    (checkpoint_copy / "chat_template.jinja").write_text(f"{{% for m in messages %}}{turn}{{% endfor %}}")
    assert open_checkpoint(str(checkpoint_copy)).stop_tokens == stops


@pytest.mark.parametrize("special", [True, False])
def test_a_token_that_only_the_tokenizers_config_lists_stops_an_answer(checkpoint_copy, quick_recipe, special):
    listed = {"258": {"content": "<|over|>", "special": special}, "259": {"content": "<pad>", "special": True}}
    template = TEMPLATE.replace("{{ eos_token }}", "<|over|>")
    edit_json(checkpoint_copy / "tokenizer_config.json", added_tokens_decoder=listed, chat_template=template)
    export(str(checkpoint_copy), out := checkpoint_copy.parent / "out", quick_recipe)
    bundle, messages = open_bundle(out), [{"role": "user", "content": "Hi"}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint_copy)
    prompt = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert 258 in prompt and Tokenizer(bundle.text, {}).encode_chat(messages) == prompt
    with dsa_edge.load(out, backend="onnxruntime") as model:
        assert model.generate("Hi", max_tokens=9, logit_bias={258: 100}) == "" and len(model.usage.tokens) <= 1
    edit_json(checkpoint_copy / "tokenizer_config.json", eos_token="<pad>")  # for which the model has no row
    with pytest.raises(DsaEdgeError, match="tokenizer has 260 tokens"):
        open_checkpoint(str(checkpoint_copy))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("added_tokens.json", {"<|over|>": 258}),
        ("special_tokens_map.json", {"pad_token": {"content": "<|over|>"}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<|over|>"]}),
    ],
)
def test_so_is_one_that_another_file_lists(checkpoint_copy, name, settings):
    (checkpoint_copy / name).write_text(json.dumps(settings), "utf-8-sig")
    assert Tokenizer(open_checkpoint(str(checkpoint_copy)).text, {}).encode_raw("<|over|>") == [258]


def test_a_tokenizers_other_settings_are_neither_refused_nor_stored(checkpoint_copy):
    odd = {"unk_token": "", "eos_token": {"content": "<|e|>"}, "add_special_tokens": True, "padding_side": "Left"}
    edit_json(checkpoint_copy / "tokenizer_config.json", use_auth_token="hf_secret", **odd)
    opened = open_checkpoint(str(checkpoint_copy))
    assert opened.template_tokens == {"eos_token": "<|e|>"} and "hf_secret" not in opened.text.tokenizer


def test_sampling_without_a_temperature_is_at_1(checkpoint_copy):
    edit_json(checkpoint_copy / "generation_config.json", do_sample=True)
    assert open_checkpoint(str(checkpoint_copy)).sampling.temperature == 1
