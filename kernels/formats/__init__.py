"""The number formats: how each is laid out, made from floats, and unpacked in a kernel."""
