"""What users declare, read and checked. It works before Django is set up."""
