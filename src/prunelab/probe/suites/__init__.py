"""What a probe asks, and how it is judged."""
