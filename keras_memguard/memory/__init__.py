"""Readings of the host's and the cards' memory. Nothing here knows Keras or a framework."""
