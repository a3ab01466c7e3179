"""What every service stands on: the store, jobs, and serving."""
