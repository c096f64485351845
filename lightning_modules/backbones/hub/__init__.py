"""Backbones that wrap a pre-trained model of transformers, with its own processor, and train it with LoRA."""
