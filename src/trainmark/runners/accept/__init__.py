"""`trainmark accept`: checking a delivered machine or cluster."""
