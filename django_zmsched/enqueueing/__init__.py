"""Has the functions that users call to declare a job, to enqueue it, and to change it later."""
