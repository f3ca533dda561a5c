"""The step that stands in for the model's own: run, undo, run another way."""
