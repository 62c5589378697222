"""A device that executes CUDA C++ on one core of the host."""
