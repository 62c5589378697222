"""Jobs that run as shards on several workers."""
