"""For tests that hold a `Cache` with no server around it."""


def clear(cache):
    """All at once, where the server goes in steps. Returns the number of whole entries."""
    return sum(cache.index.sweep((b"",)))
