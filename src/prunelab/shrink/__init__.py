"""The search for steps that meet a budget."""
