"""From source to a binary and the signature that its arguments are checked against."""
