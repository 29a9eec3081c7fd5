"""Running one handler, deciding what its outcome means, and writing that decision."""
