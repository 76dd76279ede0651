"""What the bytes in shared memory mean."""
