"""What "auto" measures and chooses."""
