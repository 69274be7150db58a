"""Reads what people type and save: values, tables, JSON and YAML. Importing it does not load PyTorch."""
