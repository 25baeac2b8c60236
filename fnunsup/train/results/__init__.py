"""What training gives: `Run` and `Runs`, their tables and comparisons, and the record of how they were made."""
