"""What tests share, in a module for each job. No test module imports another."""
