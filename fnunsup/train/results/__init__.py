"""What training gives."""
