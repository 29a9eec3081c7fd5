"""What users call to declare a job, to enqueue it, and to change it afterwards."""
