"""What a running agent serves."""
