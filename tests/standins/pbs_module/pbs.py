"""What a hook sees of PBS, as its documentation has it. The event is in $PBS_STANDIN, as JSON."""

import json
import os

EXECJOB_EPILOGUE, EXECHOST_PERIODIC, EXECJOB_LAUNCH = 0x100, 0x800, 0x2000
EXECJOB_BEGIN, EXECJOB_END = 0x40, 0x200
LOG_WARNING = 2

_given = json.loads(os.environ["PBS_STANDIN"])
_log = []
pbs_conf = {"PBS_HOME": _given["home"]}
hook_config_filename = _given["config"]


class _Job:
    def __init__(self, job_id):
        self.id, self.euser, self.run_count = job_id, "ann", 1
        self.exec_vnode = "(n0[0]:ncpus=1)+(n1[0]:ncpus=1:ngpus=16)"
        self.resources_used = {}

    def in_ms_mom(self):
        return _given["is_primary"]


class _Event:
    def __init__(self):
        self.type = globals()[_given["type"]]
        self._jobs = {job_id: _Job(job_id) for job_id in _given["jobs"]}
        if self.type == EXECHOST_PERIODIC:
            self.job_list = self._jobs
        else:
            [self.job] = self._jobs.values()
        self.env = {"CUDA_VISIBLE_DEVICES": "0\\,1\\,2"}

    def accept(self):
        used = {job_id: job.resources_used for job_id, job in self._jobs.items()}
        print(json.dumps({"used": used, "log": _log}))
        raise SystemExit


_event = _Event()


def event():
    return _event


def logmsg(level, text):
    _log.append(text)
