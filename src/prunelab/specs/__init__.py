"""What a run is asked to do: validated specs, presets, and the catalogue of methods and features."""
