"""The Gluon product for Hopper: one warp feeds a ring of shared-memory stages, and one or two warpgroups multiply.

Each consumer takes its own rows of the left operand, so one's scaling and epilogue overlap the other's wgmma.
"""
