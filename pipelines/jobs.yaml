# This writes what each job has used of the GPUs to a file, and names the job in each alert.
#   gpustream run jobs.yaml
#   gpustream job start demo --gpus 0,1; gpustream job stop demo
sources:
  - type: ${GPU_SOURCE:-auto}
  - type: kernel_log
  - type: rdma
  # This finds Slurm jobs, PBS jobs and pods from the cgroups of the processes on the GPUs.
  - type: jobs

transforms:
  - type: jobs
  - type: health

sinks:
  - {type: stdout, records: [event, alert]}
  - {type: file, path: "${JOBS_FILE:-jobs.jsonl}", records: [job]}
