"""The on-device daemon: OpenAI's API over one model."""
