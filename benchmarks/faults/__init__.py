"""Killed, frozen and resumed jobs, and what the watchdog costs."""
