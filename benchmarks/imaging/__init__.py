"""Image reconstruction and restoration."""
