"""Measures gpusched beside the tools that people use instead. docs/speed.md has the method."""
