"""Decisions from stored draws. Candidates are compared draw by draw, so that shared uncertainty cancels."""
