"""Small checkpoints, and the layers that each real engine builds from them."""
