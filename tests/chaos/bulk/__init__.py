"""The storm's bulk jobs and jobs with `keep`.

They are an app of their own, because release 1.1 has neither and has to import `tests.chaos.tasks`.
"""
