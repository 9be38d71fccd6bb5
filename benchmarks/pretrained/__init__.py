"""What each process holds and reads while a model is loaded and exported."""
