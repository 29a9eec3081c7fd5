"""Small tools that every layer uses. None of them knows about jobs or the database."""
