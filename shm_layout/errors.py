class Error(Exception):
    """The base of every kvshm error. Its message names the cause and the remedy."""
