"""From a function written for one device to the part of it that each device runs."""
