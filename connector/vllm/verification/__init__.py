"""vLLM's side of `kvshm verify`. No engine that serves users imports any of this."""
