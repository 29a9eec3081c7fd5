"""The subcommands of `manage.py zmsched`."""
