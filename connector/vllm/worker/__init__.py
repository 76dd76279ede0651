"""The half of the connector that runs in each worker, and carries out the scheduler's jobs."""
