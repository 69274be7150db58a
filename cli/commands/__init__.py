"""A module for each command. It leaves heavy imports to the command's body, so that `--help` is quick."""
