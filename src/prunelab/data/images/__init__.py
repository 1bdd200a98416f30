"""Reading images from folders, tables and the hub."""
