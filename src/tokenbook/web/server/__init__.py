"""What is around the pages: the process, the guards, the sign-in and the metrics."""
