"""What the server counts and reports, for `kvshm status` and for Prometheus."""
