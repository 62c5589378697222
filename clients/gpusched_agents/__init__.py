"""The daemon's processes that are clients on behalf of users who are elsewhere."""
