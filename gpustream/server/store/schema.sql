-- This is format 1 of cluster.db. Times are microseconds since 1970, and records are JSON.

CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;

CREATE TABLE hosts (
    name TEXT PRIMARY KEY,
    last_seen_us INTEGER NOT NULL,
    state BLOB NOT NULL
) WITHOUT ROWID;

-- A row is one GPU's stay in one slot. `until_us` is null while the GPU is still there.
CREATE TABLE slots (
    host TEXT NOT NULL,
    gpu_id TEXT NOT NULL,
    board TEXT NOT NULL,
    slot TEXT NOT NULL,
    tags BLOB NOT NULL,
    origin TEXT NOT NULL,
    since_us INTEGER NOT NULL,
    until_us INTEGER
);
CREATE INDEX slots_by_host ON slots (host, gpu_id);
CREATE INDEX slots_by_board ON slots (board);

-- A row is one event, or one alert with its resolution.
CREATE TABLE history (
    -- This is the record's time in milliseconds, shifted left by 20 bits, plus a serial number.
    id INTEGER PRIMARY KEY,
    -- This is an alert's id and host, or a digest of an event, by which a repeat is recognised.
    identity TEXT NOT NULL UNIQUE,
    is_alert INTEGER NOT NULL,
    host TEXT NOT NULL,
    board TEXT NOT NULL,
    -- This is above 0 for a fault that counts in the ranking of offenders.
    weight REAL NOT NULL,
    -- This is less than `weight` if the host has just had another fault of the same cause.
    host_weight REAL NOT NULL,
    stored_us INTEGER NOT NULL,
    ended_us INTEGER,
    -- This is 1 if the server has ended the alert by itself, with no word from the alert's origin.
    is_concluded INTEGER NOT NULL DEFAULT 0,
    acknowledgement BLOB,
    record BLOB NOT NULL,
    resolution BLOB,
    words TEXT NOT NULL,
    -- Each token here stands for one fact that can be filtered by, such as the host.
    facets TEXT NOT NULL
);
CREATE INDEX alerts_by_end ON history (ended_us) WHERE is_alert;
CREATE INDEX faults_by_host ON history (host, id, host_weight) WHERE weight > 0;
CREATE INDEX faults_by_board ON history (board, id, weight) WHERE weight > 0;

CREATE VIRTUAL TABLE search USING fts5 (
    words, facets, content = history, content_rowid = id, columnsize = 0
);
CREATE TRIGGER history_added AFTER INSERT ON history BEGIN
    INSERT INTO search (rowid, words, facets) VALUES (new.id, new.words, new.facets);
END;
CREATE TRIGGER history_deleted AFTER DELETE ON history BEGIN
    INSERT INTO search (search, rowid, words, facets)
    VALUES ('delete', old.id, old.words, old.facets);
END;

CREATE TABLE silences (
    node TEXT NOT NULL,
    id TEXT NOT NULL,
    silence BLOB NOT NULL,
    ended_us INTEGER,
    PRIMARY KEY (node, id)
);
CREATE INDEX silences_by_end ON silences (ended_us);

-- A row is one run of a job, over all its hosts. `end_us` is as far as it has been counted.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    job_id TEXT NOT NULL,
    user TEXT NOT NULL,
    account TEXT NOT NULL,
    namespace TEXT NOT NULL,
    start_us INTEGER NOT NULL,
    end_us INTEGER NOT NULL,
    running_hosts INTEGER NOT NULL,
    gpu_seconds REAL NOT NULL,
    idle_gpu_seconds REAL NOT NULL,
    joules REAL NOT NULL,
    stored_us INTEGER NOT NULL,
    totals BLOB NOT NULL
);
CREATE INDEX jobs_by_id ON jobs (job_id, end_us);
CREATE INDEX jobs_by_end ON jobs (end_us, start_us);
CREATE INDEX jobs_by_user ON jobs (user, end_us);
CREATE INDEX jobs_by_account ON jobs (account, end_us);
CREATE INDEX jobs_by_namespace ON jobs (namespace, end_us);
CREATE INDEX running_jobs ON jobs (start_us) WHERE running_hosts > 0;

-- A row is one host's latest record of a job.
CREATE TABLE job_hosts (
    host TEXT NOT NULL,
    job_id TEXT NOT NULL,
    start_us INTEGER NOT NULL,
    job INTEGER NOT NULL,
    end_us INTEGER NOT NULL,
    is_running INTEGER NOT NULL,
    stored_us INTEGER NOT NULL,
    record BLOB NOT NULL,
    UNIQUE (host, job_id, start_us)
);
CREATE INDEX job_hosts_by_job ON job_hosts (job, host);
CREATE INDEX job_hosts_by_end ON job_hosts (host, end_us);
CREATE INDEX running_job_hosts ON job_hosts (host, stored_us) WHERE is_running;

-- This sums up `jobs` by the day of `end_us`, in UTC, so that a year's usage is quick to add up.
CREATE TABLE daily_usage (
    day INTEGER NOT NULL,
    user TEXT NOT NULL,
    account TEXT NOT NULL,
    namespace TEXT NOT NULL,
    jobs INTEGER NOT NULL,
    gpu_seconds REAL NOT NULL,
    idle_gpu_seconds REAL NOT NULL,
    joules REAL NOT NULL,
    PRIMARY KEY (day, user, account, namespace)
) WITHOUT ROWID;

-- A row says that a sink has been sent an alert: as itself if `page_id` is empty, and otherwise in
-- that page. `page_id` is null while the alert waits for others of the same cause.
CREATE TABLE sent_alerts (
    sink TEXT NOT NULL,
    host TEXT NOT NULL,
    alert_id TEXT NOT NULL,
    page_id TEXT,
    PRIMARY KEY (sink, host, alert_id)
) WITHOUT ROWID;

CREATE TABLE pages (
    sink TEXT NOT NULL,
    page_id TEXT NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (sink, page_id)
);

CREATE TABLE outbox (number INTEGER PRIMARY KEY, sink TEXT NOT NULL, record BLOB NOT NULL);
