"""Steps in order, and the searches that choose them: method auto's for images, and shrink's for a budget."""
