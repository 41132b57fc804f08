"""GGUF files: their tensors and metadata, and the language models and tokenizers that they hold."""
