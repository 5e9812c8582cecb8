"""One file for each family, which wires a config.json into blocks."""
