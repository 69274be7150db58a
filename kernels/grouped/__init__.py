"""Products over groups whose sizes are on the device, and the MoE layer that is built from them."""
