"""Writers of posterior draws."""
