"""What every operator stands on: the spec, the launch path and shared device code."""
