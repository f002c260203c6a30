"""Adapters that PEFT itself makes and saves, with random values in place of training."""

import warnings

import peft
import torch
import transformers

from dsa_edge.evaluate.reference import Reference, auto_class

TOKENS = torch.tensor([[5, 7, 258, 9, *range(40, 60)]])


def save_adapter(base, folder, vocabulary=None, seed=1, size=0.05, **settings):
    """`vocabulary` is the size that the embedding is given first. Returns PEFT's logits for TOKENS."""
    torch.manual_seed(seed)
    model = auto_class(transformers.AutoConfig.from_pretrained(base), False).from_pretrained(base, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    usual = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return model(input_ids=TOKENS).logits[0]


def assert_merged(opened, expected):
    network, reference = opened.load(), Reference(opened.source, opened.architecture)
    torch.testing.assert_close(network.logits(network(TOKENS))[0], expected, atol=1e-4, rtol=0)
    got = torch.tensor(reference.logits(reference.hidden(TOKENS[0].tolist())))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
