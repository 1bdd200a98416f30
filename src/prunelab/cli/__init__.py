"""The typer commands and their Rich output."""
