"""The link between the launchers of a job's nodes."""
