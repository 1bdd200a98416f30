"""The panels that the tabs are made of."""
