"""What the commands find out and do, apart from their flags and their output."""
