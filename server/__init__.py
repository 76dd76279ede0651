"""The cache server."""
