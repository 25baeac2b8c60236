"""Training over the processes of a job, which share either the runs or the rows of each batch."""
