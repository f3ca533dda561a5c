"""What users read. It listens to events, and steers nothing."""
