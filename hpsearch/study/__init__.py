"""Internal: the study file, the coordinator, the trial that ranks see, and the store."""
