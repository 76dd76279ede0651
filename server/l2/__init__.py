"""The second tier: a directory or a bucket behind L1. docs/l2.md describes it."""
