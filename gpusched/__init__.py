"""gpusched."""
