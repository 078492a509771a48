"""Adapters from each library's distributions to the independent factors of a `Prior`."""
