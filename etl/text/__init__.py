"""Tokenizers, chat templates and conversations: what the `text` and `chat` features are made of."""
