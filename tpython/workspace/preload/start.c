/* Set the library up as a process starts, and answer tpython's questions. */
#include "library.h"
#include <dlfcn.h>
#include <signal.h>

struct job job;
const char *const variable_names[VARIABLES] = {
    [NOTES] = "TPYTHON_NOTES",     [WORKSPACE] = "TPYTHON_FROZEN", [STATE] = "TPYTHON_STATE",
    [JOB_ID] = "TPYTHON_JOB_ID",   [FENCE] = "TPYTHON_FENCE",      [GPUS] = "TPYTHON_GPUS",
    [UUIDS] = "TPYTHON_GPU_UUIDS", [STEP] = "TPYTHON_SLURM_STEP",  [ORDER] = "CUDA_DEVICE_ORDER",
};
char kept_variables[VARIABLES][4096];

/* tpython removes the folder for notes when the job ends. What outlives the job is then free. */
bool job_is_over(void) { return !exists(job.values[NOTES]); }

/* A program may look for a call that its libc lacks, and find ours. */
static long not_implemented(void) {
    errno = ENOSYS;
    return -1;
}

#pragma weak dlvsym /* musl has none. */

void *find_original(struct original *original) {
    if (original->function) return original->function;
    /* Before glibc 2.36, dlsym gives the oldest posix_spawn, which hands bad files to a shell. */
    bool has_versions = dlvsym && is_among(original->name, "posix_spawn posix_spawnp");
    void *found = has_versions ? dlvsym(RTLD_NEXT, original->name, "GLIBC_2.15") : NULL;
    if (!found) found = dlsym(RTLD_NEXT, original->name);
    if (!found) dlerror(); /* The program must not take this error for its own. */
    return original->function = found ? found : (void *)not_implemented;
}

/* Or a program that was built with AddressSanitizer would refuse to start after us. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

/* tpython calls this when a job runs it. */
EXPORT void tpython_switch_off(void) {
    job.library = NULL;
    job.is_frozen = job.is_fenced = false;
}

/* --requeue starts a job with USR1 ignored. Lightning would take that for a handler of the user's,
 * and save nothing when it is warned. So Python is told that the signal has no handler. */
WRAP(int, sigaction, (int number, const struct sigaction *new, struct sigaction *old)) {
    int result = ORIGINAL(sigaction)(number, new, old);
    bool asks = job.hides_ignored_usr1 && number == SIGUSR1 && !result && old && !new;
    if (asks && old->sa_handler == SIG_IGN) old->sa_handler = SIG_DFL;
    return result;
}

/* The variables are copied, since a process may write over its environment. */
static void keep_variables(void) {
    for (enum variable variable = 0; variable < VARIABLES; variable++) {
        const char *name = variable_names[variable], *value = value_in(environ, name);
        char *kept = stpcpy(stpcpy(kept_variables[variable], name), "=");
        if (value && strlen(value) + NAME_SIZE < sizeof *kept_variables) strcpy(kept, value);
        job.values[variable] = kept;
    }
}

/* What srun or sbatch has started from within the job has other GPUs. */
static bool is_in_another_slurm_step(void) {
    char step[PATH_SIZE];
    const char *id = value_in(environ, "SLURM_JOB_ID"), *part = value_in(environ, "SLURM_STEP_ID");
    return id && strcmp(JOIN(step, id, ".", part ? part : ""), job.values[STEP]);
}

static void set_up(const char *library) {
    char index[PATH_SIZE];
    const char *name = program_invocation_short_name;
    job.name = *job.values[JOB_ID] ? job.values[JOB_ID] : name_of(job.values[WORKSPACE]);
    job.is_shell = is_among(name, "sh bash dash zsh ksh csh tcsh");
    job.is_git = !strcmp(name, "git") || starts_with(name, "git-");
    job.hides_ignored_usr1 = starts_with(name, "python") && value_in(environ, "SLURM_JOB_ID");
    job.is_fenced = *job.values[FENCE] && !is_in_another_slurm_step();
    if (*job.values[WORKSPACE]) {
        job.is_frozen = read_index(load(JOIN(index, job.values[WORKSPACE], "/frozen.index")));
        if (!job.is_frozen && !job_is_over()) give_up(index);
    }
    job.library = library;
}

/* tpython starts a program only to ask: whether this `loads`, which files have `changed`, or to
 * `finish` what the job's last processes have left open. */
static _Noreturn void answer(const char *question) {
    enum { ANSWERED = 77 };
    bool lists = job.is_frozen && !strcmp(question, "changed");
    bool finishes = job.is_frozen && !strcmp(question, "finish");
    if (finishes) after_children(true);
    for (struct entry *file = frozen.first; (lists || finishes) && file < frozen.end; file++) {
        if (file->was.flags & FOLDER) continue;
        if (lists && is_frozen(file)) write_field(STDOUT_FILENO, file->path);
        if (finishes && is_stale(file) && was_born_here(file->path)) is_frozen(file);
    }
    for (;;) KERNEL(exit_group, ANSWERED);
}

extern struct original __start_originals[] __attribute__((visibility("hidden")));
extern struct original __stop_originals[] __attribute__((visibility("hidden")));

__attribute__((constructor)) static void begin(void) {
    int earlier_error = errno;
    /* All are found now, since dlsym must not be called after vfork or in a signal handler. */
    for (struct original *each = __start_originals; each < __stop_originals; each++)
        find_original(each);
    keep_variables();
    Dl_info self;
    if (!job_is_over() && dladdr((void *)begin, &self) && strlen(self.dli_fname) < PATH_SIZE)
        set_up(self.dli_fname);
    const char *question = value_in(environ, "TPYTHON_QUESTION");
    if (question) answer(question);
    raise_fence();
    if (job.is_frozen) {
        stop_watching_launcher(KERNEL(getpid, 0));
        stop_watching_launcher(KERNEL(getppid, 0));
    }
    errno = earlier_error;
}
