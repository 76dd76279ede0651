"""The three payload routes, each with both of its ends."""
