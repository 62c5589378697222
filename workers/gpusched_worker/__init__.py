"""The processes that manage a device, run jobs on it, and compile for it."""
