"""Each module lists its commands in `COMMANDS`, and leaves heavy imports to their bodies so that `--help` is quick."""
