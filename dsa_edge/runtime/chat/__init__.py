"""Reasoning and tool calls: how a chat template writes them, and how they are read from an answer."""
