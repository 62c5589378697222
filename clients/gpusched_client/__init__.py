"""The Python API. Programs reach it as `import gpusched`."""
