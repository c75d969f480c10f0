"""The YAML spec: its model, and errors that give file and line."""
