"""Take back what a step has written."""
