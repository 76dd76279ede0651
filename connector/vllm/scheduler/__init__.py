"""The half of the connector that runs in vLLM's scheduler, and plans each load and store."""
