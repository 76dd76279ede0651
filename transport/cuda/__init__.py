"""The CUDA driver, by plain integer addresses: no torch and no kernels."""
