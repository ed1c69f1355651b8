"""What is stored: saved cases, known findings, runs and vectors."""
