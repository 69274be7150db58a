"""Kernels that join a product to the SiLU and the quantizer after it, and so are built of several families."""
