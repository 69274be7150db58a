"""A module for each epilogue. Every pipeline runs any of them, under any scheduler."""
