"""What differs between vLLM's releases, and the methods of vLLM's that kvshm wraps."""
