"""Tokenization of text and chats, in the format that the model was trained on."""

from finetune.data.tokenization.base import Tokenizer
from finetune.data.tokenization.loader import find_mistral_tokenizer, load_tokenizer

__all__ = ["Tokenizer", "find_mistral_tokenizer", "load_tokenizer"]
