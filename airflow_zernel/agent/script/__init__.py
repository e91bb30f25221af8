"""What makes the user's script run as it does by hand, and keeps its work from being lost."""
