"""What the examples learn, with compression and on several devices."""
