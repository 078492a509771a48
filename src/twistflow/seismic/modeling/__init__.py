"""Wave propagation and reverse-time migration."""
