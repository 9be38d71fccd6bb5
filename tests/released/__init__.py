"""What the released commit 07e4b7a did. Every test here passes on that commit too."""
