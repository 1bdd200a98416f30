"""The tabs and dialogs."""
