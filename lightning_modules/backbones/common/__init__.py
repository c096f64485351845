"""Layers, heads and weight loading that several backbones share."""
