"""What runs in the measuring worker, the only process that touches the GPU."""
