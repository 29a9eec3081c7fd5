project = "django-zmsched"
copyright = "the django-zmsched authors"
exclude_patterns = ["examples"]
html_theme_options = {"page_width": "1100px", "description": "Schedules and jobs for Django"}
