"""From a prompt to text: tokenizer, chat template, sampling and generation."""
