"""What the model talks to."""
