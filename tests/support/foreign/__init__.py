"""A database backend of a kind that we do not know."""
