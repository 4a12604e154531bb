/* Record what this job writes, learn what other jobs have written, and leave notes for the log. */
#include "library.h"
#include <sys/uio.h>
#include <time.h>

/* ---- Notes, which the keeper passes on ---- */

char *in_notes(char *out, const char *name, const char *ending) {
    return JOIN(out, job.values[NOTES], "/", name, ending);
}

static NOINLINE void add_note(const char *list, const char *path, const char *message) {
    char file[PATH_SIZE];
    int fd = open_file(in_notes(file, list, ""), O_WRONLY | O_CREAT | O_APPEND, 0600);
    struct iovec both[] = {{(void *)path, strlen(path) + 1},
                           {(void *)message, strlen(message) + 1}};
    KERNEL(writev, fd, both, 2);
    KERNEL(close, fd);
}

void note(const char *path, const char *message) { add_note("notes", path, message); }

/* For when no note can be left. */
NOINLINE void say(const char *first, const char *second) {
    char line[PATH_SIZE];
    JOIN(line, "tpython: ", first, " ", second, "\n");
    KERNEL(write, STDERR_FILENO, line, strlen(line));
}

/* An error could be caught, and today's code run after all. So the process ends. */
void give_up(const char *path) {
    add_note("broken", path, "is missing or damaged in the job's frozen code");
    say(path, "is missing or damaged in the job's frozen code, so the job stops.");
    for (;;) KERNEL(exit_group, 125);
}

/* ---- The journal: a count, and then a key for each thing that the job has written ----
 *
 * Its room is reserved at submission. It is opened for each use, which on NFS is what shows one
 * node the writes of another. If the home cannot be written, a spare in memory takes over. */

static char *journal_path(char *out, bool spare) {
    const char *workspace = job.values[WORKSPACE];
    if (spare) return JOIN(out, "/dev/shm/tpython-journal-", name_of(workspace));
    return JOIN(out, workspace, "/journal");
}

static bool append_key(const char *journal, int flags, uint64_t key) {
    struct lock lock = lock_file(journal, flags);
    uint64_t count = 0;
    bool is_open = KERNEL(pread64, lock.fd, &count, sizeof count, 0) > 0 || flags & O_CREAT;
    count++;
    bool written = is_open && KERNEL(pwrite64, lock.fd, &key, sizeof key, count * sizeof key) > 0 &&
                   KERNEL(pwrite64, lock.fd, &count, sizeof count, 0) > 0;
    return unlock_file(lock) && written;
}

static NOINLINE void record(uint64_t key) {
    char path[PATH_SIZE];
    if (append_key(journal_path(path, false), 0, key)) return;
    if (append_key(journal_path(path, true), O_CREAT, key)) return;
    KERNEL(truncate, journal_path(path, false), 0); /* An empty journal ends the freezing. */
    say("cannot record the job's writes,", "so from now on it gets today's files.");
}

/* Whether one of the keys is recorded. If that cannot be told, it counts as recorded. */
static NOINLINE bool is_recorded(const uint64_t *keys, int key_count) {
    union {
        char path[PATH_SIZE];
        uint64_t keys[PATH_SIZE / sizeof(uint64_t)];
    } buffer;
    bool found = job_is_over();
    for (int spare = 0; spare <= 1 && !found; spare++) {
        int fd = open_file(journal_path(buffer.path, spare), O_RDONLY, 0);
        if (fd == -ENOENT && !spare && !job_is_over()) give_up(buffer.path);
        uint64_t left = 0;
        found = KERNEL(read, fd, &left, sizeof left) <= 0 && !spare;
        for (long size; left && !found && (size = KERNEL(read, fd, &buffer, sizeof buffer)) > 0;)
            for (size_t at = 0; at < size / sizeof *keys && left; at++, left--)
                for (int key = 0; key < key_count; key++) found |= buffer.keys[at] == keys[key];
        KERNEL(close, fd);
    }
    return found;
}

/* Whether the job has written this path, or moved or removed a folder above it. */
NOINLINE bool owns(const char *path) {
    uint64_t keys[32];
    int count = 0;
    for (size_t size = strlen(path); size && count < 32; size--)
        if (!path[size] || path[size] == '/') keys[count++] = hash(path, size);
    return is_recorded(keys, count);
}

void own(const char *path) {
    if (!owns(path)) record(hash(path, strlen(path)));
}

/* Rust's tempfile makes its file through libc, and renames it behind libc's back. So a file that
 * the job has created is also known by its inode and its time of birth. */
static uint64_t birth_key(const char *path) {
    struct facts now;
    if (!look(path, &now)) return 0;
    uint64_t identity[] = {now.inode, now.born};
    return hash((const char *)identity, sizeof identity);
}

NOINLINE void record_birth(int fd) {
    char path[PATH_SIZE];
    if (!locate(fd, "", path) || !find_folder_of(path) || job_is_over()) return;
    record(birth_key(path));
    KERNEL(mknodat, AT_FDCWD, in_notes(path, "born", ""), S_IFREG | 0600, 0);
}

bool was_born_here(const char *path) {
    uint64_t key = birth_key(path);
    return key && is_recorded(&key, 1);
}

/* ---- Files that jobs write for each other. workspace/shared_files.py has the layout ---- */

enum { NAME_BUCKETS = 16384, LONGEST_KEY = 200 };

/* Whether some job may have frozen a file of this name. */
NOINLINE bool may_be_shared(const char *name) {
    static time_t refreshed;
    char path[PATH_SIZE];
    JOIN(path, job.values[STATE], "/shared-files/names/");
    if (refreshed != time(NULL)) { /* Or NFS could hide another machine's news for a minute. */
        refreshed = time(NULL);
        look(path, &(struct facts){0});
    }
    return exists(JOIN(path, path, DIGITS((hash(name, strlen(name)) >> 8) % NAME_BUCKETS)));
}

static char *shared_path(char *out, const char *folder, const char *path) {
    const char *key = path + (strlen(path) > LONGEST_KEY ? strlen(path) - LONGEST_KEY : 0);
    JOIN(out, job.values[STATE], "/shared-files/", folder, "/", key);
    for (char *at = *out ? out + strlen(out) - strlen(key) : out; *at; at++)
        if (*at == '/') *at = '%';
    return out;
}

/* Tell the jobs that have frozen `path` that this one writes it. */
NOINLINE void share(const char *path) {
    char marker[PATH_SIZE];
    look(shared_path(marker, "followed", ""), &(struct facts){0});
    if (!exists(shared_path(marker, "followed", path))) return;
    KERNEL(mkdirat, AT_FDCWD, shared_path(marker, "writers", path), 0700);
    int fd = open_file(JOIN(marker, marker, "/", job.name), O_WRONLY | O_CREAT, 0600);
    write_field(fd, DIGITS(KERNEL(getpid, 0)));
    KERNEL(close, fd);
}

static bool writer_counts(const char *writer, const void *context) {
    const struct entry *file = context;
    char marker[PATH_SIZE];
    struct facts written;
    if (!strcmp(writer, frozen.submitter)) return false;
    if (file->was.flags & NAMED && !is_among(writer, frozen.awaited)) return false;
    JOIN(marker, shared_path(marker, "writers", file->path), "/", writer);
    return look(marker, &written) && written.modified >= file->was.since;
}

/* Whether another job has written it in a way that this job must see. */
NOINLINE bool another_job_wrote(const struct entry *file) {
    char folder[PATH_SIZE];
    if (file->was.flags & (CODE | FOLDER)) return false;
    look(shared_path(folder, "writers", ""), &(struct facts){0});
    return any_name_in(shared_path(folder, "writers", file->path), writer_counts, file);
}
