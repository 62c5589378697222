"""The `gpusched` command."""
