"""The pipeline for Hopper, in Gluon: one warp fills a ring of shared-memory stages by TMA, and warpgroups multiply.

A weight format has `descriptors`, and `corners(product, tile, step)`, which says where each is read. The consumer is
the part that a product chooses: `unpacking.py` has the one for formats that are unpacked in registers.
"""
