"""Who runs what, and when: a state machine with no sockets and no clock."""
