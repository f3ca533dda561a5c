"""Memory figures for each epoch, the leaks that they show, and the log file."""
