"""Experiment YAMLs, with their parts and presets."""
