"""Planning a copy between paged tensors and L1, and running that plan on the CPU."""
