"""The CUDA driver, NVML, pinned RAM, and the machine's limits."""
