"""Reading documents, and short texts with their labels."""
