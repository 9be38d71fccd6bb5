"""What unmodified losses cost."""
