"""Text tables and spreadsheets."""
