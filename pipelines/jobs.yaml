# Per-job accounting: jobs' totals in a file, and alerts that name their job.
#   gpustream run jobs.yaml
#   gpustream job start demo --gpus 0,1; gpustream job stop demo
sources:
  - type: ${GPU_SOURCE:-auto}
  - type: kernel_log
  - type: jobs # finds Slurm's and PBS's jobs, and pods, by their processes' cgroups

transforms:
  - type: jobs
  - type: health

sinks:
  - {type: stdout, records: [event, alert]}
  - {type: file, path: "${JOBS_FILE:-jobs.jsonl}", records: [job]}
