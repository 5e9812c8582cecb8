"""What each weight code is: its sizes and scales. Nothing here imports torch."""
