"""Split documents into training and validation rows that have no content in common."""
