"""What `kvshm bench` measures with. The suite in benchmarks/ builds on the same parts."""
