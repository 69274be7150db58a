"""What the workers compile, run and check: a config of a planned kernel, a library's function, an engine's kernel."""
