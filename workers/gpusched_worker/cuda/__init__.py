"""NVIDIA cards, through the CUDA driver."""
