"""Internal: reads a study, for tables, export and the report. Needs no MPI."""
