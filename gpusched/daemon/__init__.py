"""The process around the scheduler: sockets, identity and child processes."""
