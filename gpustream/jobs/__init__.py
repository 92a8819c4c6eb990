"""Works out what each job has used of the GPUs. The accounting does no I/O and reads no clock."""
