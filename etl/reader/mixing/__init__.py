"""Reading sources by weight: shares, the plan of an epoch, and the place in each source."""
