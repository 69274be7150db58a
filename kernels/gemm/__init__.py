"""What the dense, packed and grouped products share."""
