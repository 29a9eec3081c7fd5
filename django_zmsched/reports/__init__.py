"""Read-only queries, and explanations in words, for the admin and the command line."""
