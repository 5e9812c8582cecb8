"""The `rimuru` command."""
