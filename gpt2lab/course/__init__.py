"""The learner's side: kernel files, their ranking, exercises and the cell magic."""
