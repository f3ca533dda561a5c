"""The commands. They start even where Keras has no back end."""
