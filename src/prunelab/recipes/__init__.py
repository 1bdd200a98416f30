"""Steps in order, and the search that method auto makes for its step."""
