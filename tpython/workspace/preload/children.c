/* Stand in for the calls that start programs and wait for them.
 *
 * A child stays in the job even if its environment was emptied. For a script that has changed,
 * this reads the #! line in the kernel's place. */
#include "library.h"
#include <signal.h>
#include <stdarg.h>
#include <sys/wait.h>

/* How far a child stays in the job. */
enum stay { WHOLLY, UNFROZEN, WITHOUT_LIBRARY, NOT_AT_ALL };

static size_t count_of(char *const *words) {
    size_t count = 0;
    while (words && words[count]) count++;
    return count;
}

/* With --cleanenv, a container gets only the variables that have its program's prefix. */
static const char *container_prefix(const char *name) {
    if (!strcmp(name, "apptainer")) return "APPTAINERENV_";
    return strcmp(name, "singularity") ? NULL : "SINGULARITYENV_";
}

/* Whether this starts a container in which the library's file is missing. */
static bool hides_library(const char *name, char *const *argv) {
    if (!container_prefix(name)) return false;
    const char *home = value_in(environ, "HOME");
    for (; argv && *argv; argv++)
        if (is_among(*argv, "-c -C -H --contain --containall --compat --home --no-home --no-mount"))
            return true;
    return !home || !is_under(job.library, home);
}

static enum stay stay_of(const char *path, char *const *argv, enum program kind) {
    const char *name = name_of(path);
    if (!strcmp(name, "tpython") || starts_with(name, "tpython_ddp")) return NOT_AT_ALL;
    if (KERNEL(faccessat, AT_FDCWD, job.library, R_OK)) { /* After chroot or su. */
        if (job.is_frozen && exists(path)) say(name, "cannot reach tpython's library: not frozen.");
        return WITHOUT_LIBRARY;
    }
    if (job_is_over()) return NOT_AT_ALL;
    if (kind == FOREIGN || hides_library(name, argv)) {
        if (job.is_frozen) note(name, "cannot load tpython's library, so it is not frozen.");
        return WITHOUT_LIBRARY;
    }
    bool is_notebook =
        is_among(name, "jupyter-lab jupyter-notebook jupyter-server jupyter-console");
    return is_notebook ? UNFROZEN : WHOLLY;
}

static bool sets(const char *setting, const char *name) {
    return starts_with(setting, name) && setting[strlen(name)] == '=';
}

/* Whether the child's environment gets this variable of ours. */
static bool passes_on(enum variable variable, enum stay stay) {
    if (variable == JOB_ID) return true;
    if (variable == ORDER) return stay != NOT_AT_ALL && job.is_fenced;
    return stay != NOT_AT_ALL && !(variable == WORKSPACE && stay == UNFROZEN);
}

static bool is_dropped(const char *setting, enum stay stay) {
    char name[NAME_SIZE];
    for (const char *at = NULL; stay != NOT_AT_ALL && (at = next_fenced_name(at, name));)
        if (sets(setting, name)) return true;
    for (enum variable variable = 0; variable < ORDER; variable++)
        if (sets(setting, variable_names[variable])) return !passes_on(variable, stay);
    return sets(setting, "LD_PRELOAD");
}

/* Write the user's entries of LD_PRELOAD, with ours after them or without it. */
static char *write_preload(char *out, const char *theirs, bool with_ours) {
    const char *ours = strstr(theirs, job.library);
    if (with_ours && ours) return strcpy(out, theirs);
    if (with_ours) return strcat(strcat(strcpy(out, theirs), *theirs ? ":" : ""), job.library);
    strcpy(out, theirs);
    if (!ours) return out;
    const char *after = ours + strlen(job.library);
    if (ours > theirs) strcpy(out + (ours - theirs) - 1, after);
    else strcpy(out, *after ? after + 1 : after);
    return out;
}

/* Put a setting into the environment from `first` to `end`, in place of one for the same variable.
 * Returns the new end. */
static char **put(char **first, char **end, char *setting) {
    size_t size = strcspn(setting, "=") + 1;
    while (first < end && strncmp(*first, setting, size)) first++;
    *first = setting;
    return first == end ? end + 1 : end;
}

/* Write a setting that keeps the variable `prefix` `name` within the fence. If `env` lacks that
 * variable, it gets the value of `name`. */
static char *write_fenced(char *out, const char *prefix, const char *name, char *const *env) {
    char *value = stpcpy(stpcpy(out, prefix), name);
    const char *asked = value_in(env, out);
    *value++ = '=';
    const char *given = within_fence(name, asked ? asked : value_in(env, name), value);
    if (given != value) strcpy(value, given);
    return out;
}

/* Fill `out` with the child's environment. New strings are written to `text`. A container's
 * program has a `prefix`. */
static void write_environment(char *const *env, enum stay stay, const char *prefix, char **out,
                              char *text) {
    char **first = out;
    for (char *const *setting = env; setting && *setting; setting++)
        if (!is_dropped(*setting, stay)) *out++ = *setting;
    for (enum variable variable = 0; variable < VARIABLES; variable++)
        if (*job.values[variable] && passes_on(variable, stay) &&
            !value_in(env, variable_names[variable]))
            *out++ = kept_variables[variable];
    const char *theirs = value_in(env, "LD_PRELOAD");
    if (*write_preload(stpcpy(text, "LD_PRELOAD="), theirs ? theirs : "", stay <= UNFROZEN))
        *out++ = text;
    char name[NAME_SIZE];
    for (const char *at = NULL; stay != NOT_AT_ALL && (at = next_fenced_name(at, name));) {
        *out++ = text = write_fenced(text + strlen(text) + 1, "", name, env);
        if (!prefix) continue;
        text = write_fenced(text + strlen(text) + 1, prefix, name, env);
        out = put(first, out, text);
    }
    if (passes_on(ORDER, stay) && holds_order()) {
        order_within_fence(value_in(env, variable_names[ORDER]));
        out = put(first, out, kept_variables[ORDER]);
    }
    if (prefix && passes_on(ORDER, stay) && *job.values[ORDER]) {
        text += strlen(text) + 1;
        strcpy(stpcpy(text, prefix), kept_variables[ORDER]);
        out = put(first, out, text);
    }
    *out = NULL;
}

/* The bytes that write_environment needs for its new strings. */
static size_t text_size(char *const *env, const char *prefix) {
    const char *theirs = value_in(env, "LD_PRELOAD");
    size_t size = NAME_SIZE + strlen(theirs ? theirs : "") + strlen(job.library);
    char name[NAME_SIZE];
    for (const char *at = NULL; (at = next_fenced_name(at, name));) {
        const char *asked = value_in(env, name);
        size += NAME_SIZE + 4 + strlen(job.values[GPUS]) + strlen(asked ? asked : "");
    }
    if (!prefix) return size;
    /* Each string may come again with the prefix, and with a value that the user gave for that. */
    size = 2 * (size + NAME_SIZE) + strlen(kept_variables[ORDER]);
    for (; env && *env; env++)
        if (starts_with(*env, prefix)) size += strlen(*env);
    return size;
}

/* Memory for what does not fit on the stack. After vfork and exec nobody could free it, so each
 * thread keeps its block for the next time. */
static void *large_block(size_t size) {
    static __thread __attribute__((tls_model("initial-exec"))) struct content block;
    if ((size_t)(block.end - block.start) < size) {
        unload(block);
        block.start = allocate(size + 1);
        block.end = block.start ? block.start + size : NULL;
    }
    return block.start;
}

/* The file that execvp would run for `name`, or else that name. */
static const char *search_path(const char *name, char *out) {
    const char *folder = value_in(environ, "PATH");
    for (folder = folder ? folder : "/bin:/usr/bin"; folder;) {
        size_t size = strcspn(folder, ":");
        if (size + strlen(name) + 3 > PATH_SIZE) break;
        strcpy(out, size ? "" : ".");
        strcat(strcat(strncat(out, folder, size), "/"), name);
        if (!KERNEL(faccessat, AT_FDCWD, for_reading(AT_FDCWD, out, LOOKS), X_OK)) return out;
        folder = folder[size] ? folder + size + 1 : NULL;
    }
    return name;
}

/* Fill `out` with the command that the kernel would make for a script with this first `line`. */
static void write_script_command(char *line, const char *path, char *const *argv, char **out) {
    char *end = line + strcspn(line, "\n");
    while (end > line && strchr(" \t", end[-1])) end--;
    *end = 0;
    if (starts_with(line, "#!")) {
        char *program = line + 2 + strspn(line + 2, " \t"),
             *gap = program + strcspn(program, " \t");
        *out++ = program;
        if (*gap) *out++ = gap + strspn(gap, " \t");
        *gap = 0;
    } else {
        *out++ = "/bin/sh";
    }
    *out++ = (char *)path;
    for (size_t at = 1, count = count_of(argv); at < count; at++) *out++ = argv[at];
    *out = NULL;
}

/* One of libc's ways to start a program. Only posix_spawn has a `pid`, and what follows it. */
struct starter {
    void *function;
    bool searches;
    pid_t *pid;
    void *actions, *attributes;
};
typedef int exec_function(const char *, char *const *, char *const *);
typedef int spawn_function(pid_t *, const char *, void *, void *, char *const *, char *const *);

static int call(struct starter how, const char *path, char *const *argv, char *const *env) {
    if (!how.pid) return ((exec_function *)how.function)(path, argv, env);
    return ((spawn_function *)how.function)(how.pid, path, how.actions, how.attributes, argv, env);
}

static int start(struct starter how, const char *path, char *const *argv, char *const *env) {
    const char *their_notes = value_in(env, variable_names[NOTES]);
    bool is_another_job = job.library && their_notes && strcmp(their_notes, job.values[NOTES]);
    if (!job.library || !path || is_another_job) return call(how, path, argv, env);

    char found[PATH_SIZE], line[256] = "";
    const char *program = how.searches && !strchr(path, '/') ? search_path(path, found) : path;
    const char *copy = for_reading(AT_FDCWD, program, LOOKS);
    bool runs_copy = copy != program && !KERNEL(faccessat, AT_FDCWD, copy, X_OK);
    if (runs_copy) {
        int fd = open_file(copy, O_RDONLY, 0);
        runs_copy = KERNEL(read, fd, line, sizeof line - 1) >= 0;
        KERNEL(close, fd);
    }
    enum program kind = kind_of(runs_copy ? copy : program, true);
    enum stay stay = stay_of(program, argv, kind);
    const char *prefix = container_prefix(name_of(program));

    char *small_block[384];
    size_t env_words = count_of(env) + VARIABLES + strlen(job.values[FENCE]) + 2;
    size_t words = env_words + (runs_copy ? count_of(argv) + 4 : 0);
    size_t size = words * sizeof(char *) + text_size(env, prefix);
    char **new_env = size <= sizeof small_block ? small_block : large_block(size);
    if (!new_env) return call(how, path, argv, env);
    write_environment(env, stay, prefix, new_env, (char *)(new_env + words));
    if (runs_copy && starts_with(line, "\177ELF")) {
        path = copy;
    } else if (runs_copy) {
        write_script_command(line, program, argv, new_env + env_words);
        argv = new_env + env_words;
        path = *argv;
    }

    bool is_closed = kind != ORDINARY || stay == WITHOUT_LIBRARY;
    bool is_watched = job.is_frozen && is_closed && stay != NOT_AT_ALL && count_of(argv) > 1;
    long watched = how.pid ? KERNEL(gettid, 0) + PID_STAND_IN : KERNEL(getpid, 0);
    if (is_watched) watch(watched, argv);
    int result = call(how, path, argv, new_env);
    if (is_watched) rename_watch(watched, result ? 0 : *how.pid);
    return result;
}

WRAP(int, execve, (const char *path, char *const *argv, char *const *env)) {
    return start((struct starter){.function = ORIGINAL(execve)}, path, argv, env);
}

WRAP(int, execvpe, (const char *path, char *const *argv, char *const *env)) {
    return start((struct starter){.function = ORIGINAL(execvpe), .searches = true}, path, argv,
                 env);
}

DEFINE(int, execv, (const char *path, char *const *argv)) {
    return our_execve(path, argv, environ);
}

DEFINE(int, execvp, (const char *path, char *const *argv)) {
    return our_execvpe(path, argv, environ);
}

#define SPAWNS(name, searches) \
    WRAP(int, name, \
         (pid_t * pid, const char *path, void *actions, void *attributes, char *const *argv, \
          char *const *env)) { \
        pid_t unwanted; \
        struct starter how = {ORIGINAL(name), searches, pid ? pid : &unwanted, actions, \
                              attributes}; \
        return start(how, path, argv, env); \
    }
SPAWNS(posix_spawn, false)
SPAWNS(posix_spawnp, true)

/* execl, execlp and execle, which have their arguments written out in the call. */
#define LISTS_ARGUMENTS(name, exec, has_env) \
    DEFINE(int, name, (const char *path, char *first, ...)) { \
        va_list rest; \
        size_t count = 0; \
        va_start(rest, first); \
        for (char *word = first; word; word = va_arg(rest, char *)) count++; \
        va_end(rest); \
        char *argv[count + 1]; \
        argv[0] = first; \
        va_start(rest, first); \
        for (size_t at = 1; at <= count; at++) argv[at] = va_arg(rest, char *); \
        char *const *env = has_env ? va_arg(rest, char *const *) : environ; \
        va_end(rest); \
        return exec(path, argv, env); \
    }
LISTS_ARGUMENTS(execl, our_execve, false)
LISTS_ARGUMENTS(execlp, our_execvpe, false)
LISTS_ARGUMENTS(execle, our_execve, true)

/* glibc starts the shell of system and popen by an inner call, with this process's environment. */
static NOINLINE void mend_own_environment(void) {
    if (!job.library || job_is_over()) return;
    char preload[2 * PATH_SIZE];
    const char *theirs = value_in(environ, "LD_PRELOAD");
    theirs = theirs ? theirs : "";
    if (!strstr(theirs, job.library) && strlen(theirs) < PATH_SIZE)
        set_variable("LD_PRELOAD", write_preload(preload, theirs, true));
    for (enum variable variable = 0; variable < VARIABLES; variable++)
        if (*job.values[variable] && !value_in(environ, variable_names[variable]))
            set_variable(variable_names[variable], job.values[variable]);
}

WRAP(int, system, (const char *command)) {
    mend_own_environment();
    int status = ORIGINAL(system)(command);
    after_children(false);
    return status;
}

WRAP(void *, popen, (const char *command, const char *mode)) {
    mend_own_environment();
    return ORIGINAL(popen)(command, mode);
}

WRAP(int, pclose, (void *stream)) {
    int status = ORIGINAL(pclose)(stream);
    after_children(false);
    return status;
}

WRAP(pid_t, wait4, (pid_t pid, int *status, int flags, void *usage)) {
    pid = ORIGINAL(wait4)(pid, status, flags, usage);
    after_child(pid);
    return pid;
}

WRAP(pid_t, waitpid, (pid_t pid, int *status, int flags)) {
    pid = ORIGINAL(waitpid)(pid, status, flags);
    after_child(pid);
    return pid;
}

DEFINE(pid_t, wait3, (int *status, int flags, void *usage)) {
    return our_wait4(-1, status, flags, usage);
}

DEFINE(pid_t, wait, (int *status)) { return our_waitpid(-1, status, 0); }

WRAP(int, waitid, (int kind, id_t id, siginfo_t *info, int flags)) {
    int result = ORIGINAL(waitid)(kind, id, info, flags);
    if (!result && info) after_child(info->si_pid);
    return result;
}
