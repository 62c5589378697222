"""The page of `gpusched dashboard`, and its server."""
