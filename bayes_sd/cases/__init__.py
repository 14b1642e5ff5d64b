"""A question as the user gave it, completed from the runs of the fit."""
