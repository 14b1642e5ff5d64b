"""Fitting a table of many deployments in parts, which are independent given the shared effects.

1. A pilot finds a normal approximation to the whole posterior.
2. NUTS samples each part, with the pilot's view of all other runs as its prior, and its scales.
3. The parts' draws correct the shared effects' mean, and their spread limits that step. A part that this
   would move by over half a standard deviation is sampled again, as `schedule` says.
"""
