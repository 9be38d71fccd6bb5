"""Plain data and checks that every layer shares."""
