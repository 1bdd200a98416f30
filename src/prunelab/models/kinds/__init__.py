"""Each kind of model behind one interface, and telling which kind a checkpoint is."""
