"""Times a whole model inside vLLM, with and without our plugin, on seeded random weights."""
